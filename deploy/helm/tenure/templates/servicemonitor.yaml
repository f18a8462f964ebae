{{- if .Values.serviceMonitor.enabled }}
{{- $metadata := include "tenure.metadata" . | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tenure.name" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge $metadata.labels (.Values.serviceMonitor.labels | default dict) | toJson }}
spec:
  # Only the members' headless Service and the backup's have this port.
  endpoints:
    - port: metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      # The alert rules take each job with "tenure" in its name for one cluster.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_service_name]
          regex: (.+?)(-headless)?
          targetLabel: job
          replacement: tenure/{{ .Release.Namespace }}/$1
  selector:
    matchLabels:
      {{- include "tenure.selector" . | nindent 6 }}
{{- end }}
