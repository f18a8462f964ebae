# docs/kubernetes.md explains these, and values.schema.json checks them.

# Three members survive the loss of one, and five of two. 0 stops the cluster and keeps its members.
replicas: 3

image:
  # Build the repository's Dockerfile, and push it where your nodes can pull it.
  repository: tenure
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Names the StatefulSet and the client Service. Defaults to the release's name, with "-tenure" unless it has that word.
fullnameOverride: ""
clusterDomain: cluster.local

ports:
  client: 2379
  peer: 2380
  # Probes and metrics, in clear text. It serves no keys.
  metrics: 2381

service:
  type: ClusterIP
  annotations: {}

persistence:
  size: 16Gi
  # Empty means the cluster's default.
  storageClass: ""

autoCompaction:
  # periodic keeps history for a time, and revision keeps a number of revisions.
  mode: periodic
  # "0" keeps everything, which suits a client that compacts by itself, such as kube-apiserver.
  retention: 1h

tls:
  enabled: true
  # Secrets with tls.crt, tls.key and ca.crt, as cert-manager writes them. The chart makes those that are not named.
  existingSecret: ""
  # Its authority must sign nothing but the members' certificates.
  existingPeerSecret: ""
  # More host names for the certificate that the chart makes.
  extraNames: []
  # Demands of each client a certificate from the authority in existingSecret.
  clientCertAuth: false

auth:
  enabled: true
  # Root's first password. If neither this nor existingSecret is set, the chart makes one.
  rootPassword: ""
  existingSecret: ""
  existingSecretKey: password

# More of the server's flags, one to an item, such as --quota-backend-bytes=4GiB.
extraArgs: []
# More variables, as in a container's env.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

resources:
  requests:
    cpu: 250m
    memory: 512Mi

spread:
  # preferred puts members on different nodes where it can, and required leaves a pod pending otherwise.
  nodes: preferred
  # The same for an even spread over zones.
  zones: preferred
nodeSelector: {}
tolerations: []
nodeAffinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}

podDisruptionBudget:
  enabled: true

# An ordinary stop takes a few seconds. A pod that is scaled away waits up to this long to be removed.
terminationGracePeriodSeconds: 300

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

serviceMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 30s
  labels: {}

# Continuous backup, by a Deployment of one pod.
backup:
  enabled: false
  # s3://bucket/prefix, or a directory under /backup, where existingClaim is mounted.
  target: ""
  existingClaim: ""
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL.
  existingSecret: ""
  # 0 keeps everything.
  retention: 7d
  # age public keys to encrypt to.
  recipients: []
  extraArgs: []
  resources:
    requests:
      cpu: 100m
      memory: 256Mi
