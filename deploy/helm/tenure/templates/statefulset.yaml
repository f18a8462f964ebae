{{- $name := include "tenure.name" . }}
{{- $scheme := include "tenure.scheme" . }}
{{- $self := printf "%s://$(POD_NAME).%s" $scheme (include "tenure.podDomain" .) }}
{{- $retention := .Values.autoCompaction.retention }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ quote $name }}
  {{- include "tenure.metadata" . | nindent 2 }}
spec:
  # Nothing in the template depends on this, so scaling restarts no member.
  replicas: {{ .Values.replicas }}
  serviceName: {{ $name }}-headless
  # No pod is ready without a quorum, so they cannot wait for each other.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "tenure.memberSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tenure.memberSelector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ quote $name }}
      terminationGracePeriodSeconds: {{ int64 .Values.terminationGracePeriodSeconds }}
      {{- include "tenure.podSettings" . | nindent 6 }}
      affinity:
        {{- with .Values.nodeAffinity }}
        nodeAffinity: {{ toJson . }}
        {{- end }}
        {{- $members := dict "matchLabels" (include "tenure.memberSelector" . | fromYaml) }}
        {{- $sameNode := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $members }}
        {{- if eq .Values.spread.nodes "required" }}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {{ toJson $sameNode }}
        {{- else if eq .Values.spread.nodes "preferred" }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm: {{ toJson $sameNode }}
        {{- end }}
      {{- if ne .Values.spread.zones "none" }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: {{ ternary "DoNotSchedule" "ScheduleAnyway" (eq .Values.spread.zones "required") }}
          labelSelector: {{ toJson $members }}
      {{- end }}
      containers:
        - name: tenure
          {{- include "tenure.image" . | nindent 10 }}
          command: [tenure]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/tenure/data
            - --statefulset={{ $name }}
            - --join={{ include "tenure.serviceURL" . }}
            - --listen-client-urls={{ $scheme }}://0.0.0.0:{{ .Values.ports.client }}
            - --listen-peer-urls={{ $scheme }}://0.0.0.0:{{ .Values.ports.peer }}
            - --listen-metrics-urls=http://0.0.0.0:{{ .Values.ports.metrics }}
            - --advertise-client-urls={{ $self }}:{{ .Values.ports.client }}
            - --initial-advertise-peer-urls={{ $self }}:{{ .Values.ports.peer }}
            - --auto-compaction-mode={{ .Values.autoCompaction.mode }}
            - --auto-compaction-retention={{ kindIs "string" $retention | ternary $retention (int64 $retention) }}
            {{- if .Values.tls.enabled }}
            - --cert-file=/etc/tenure/tls/tls.crt
            - --key-file=/etc/tenure/tls/tls.key
            - --join-cacert=/etc/tenure/tls/ca.crt
            {{- if .Values.tls.clientCertAuth }}
            - --trusted-ca-file=/etc/tenure/tls/ca.crt
            - --client-cert-auth
            {{- end }}
            - --peer-cert-file=/etc/tenure/peer-tls/tls.crt
            - --peer-key-file=/etc/tenure/peer-tls/tls.key
            - --peer-trusted-ca-file=/etc/tenure/peer-tls/ca.crt
            - --peer-client-cert-auth
            {{- if not .Values.tls.existingPeerSecret }}
            # The chart's authority has signed this one certificate, and a new pod's reverse DNS lags.
            - --peer-skip-client-san-verification
            {{- end }}
            {{- end }}
            {{- if .Values.auth.enabled }}
            - --auth-root-password-file=/etc/tenure/root/password
            - --join-user=root
            - --join-password-file=/etc/tenure/root/password
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ include "tenure.literal" . }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: ETCDCTL_ENDPOINTS
              value: {{ $self }}:{{ .Values.ports.client }}
            {{- include "tenure.clientEnv" . | trim | nindent 12 }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: client, containerPort: {{ .Values.ports.client }}}
            - {name: peer, containerPort: {{ .Values.ports.peer }}}
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
          # A member answers once it has found its cluster and loaded its data. Killing it would hasten neither.
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 43200
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /var/lib/tenure}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/tenure/tls, readOnly: true}
            - {name: peer-tls, mountPath: /etc/tenure/peer-tls, readOnly: true}
            {{- end }}
            {{- if .Values.auth.enabled }}
            - {name: root, mountPath: /etc/tenure/root, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ include "tenure.tlsSecret" . | quote }}
        - name: peer-tls
          secret:
            secretName: {{ include "tenure.peerSecret" . | quote }}
        {{- end }}
        {{- if .Values.auth.enabled }}
        - name: root
          secret:
            secretName: {{ include "tenure.rootSecret" . | quote }}
            items:
              - {key: {{ quote .Values.auth.existingSecretKey }}, path: password}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.persistence.size }}
