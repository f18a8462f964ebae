{{- if .Values.backup.enabled }}
{{- $name := print (include "tenure.name" .) "-backup" }}
{{- $backup := .Values.backup }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  {{- include "tenure.metadata" . | nindent 2 }}
spec:
  replicas: 1
  # A claim may not be mountable by two pods at once. The new runner resumes where the old one stopped.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "tenure.backupSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tenure.backupSelector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "tenure.podSettings" . | nindent 6 }}
      containers:
        - name: backup
          {{- include "tenure.image" . | nindent 10 }}
          command: [tenure, backup, run]
          args:
            - {{ include "tenure.literal" $backup.target }}
            - --retention={{ $backup.retention }}
            - --listen-metrics=0.0.0.0:{{ .Values.ports.metrics }}
            {{- range $backup.recipients }}
            - {{ include "tenure.literal" (print "--recipient=" .) }}
            {{- end }}
            {{- range $backup.extraArgs }}
            - {{ include "tenure.literal" . }}
            {{- end }}
          env:
            - {name: ETCDCTL_ENDPOINTS, value: {{ include "tenure.serviceURL" . | quote }}}
            {{- include "tenure.clientEnv" . | trim | nindent 12 }}
          {{- with $backup.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $backup.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/tenure/tls, readOnly: true}
            {{- end }}
            {{- if $backup.existingClaim }}
            - {name: backup, mountPath: /backup}
            {{- end }}
      volumes:
        # Room for one snapshot and the spool.
        - {name: tmp, emptyDir: {}}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ include "tenure.tlsSecret" . | quote }}
            {{- if not .Values.tls.clientCertAuth }}
            items:
              - {key: ca.crt, path: ca.crt}
            {{- end }}
        {{- end }}
        {{- with $backup.existingClaim }}
        - name: backup
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- include "tenure.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "tenure.backupSelector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics}
{{- end }}
