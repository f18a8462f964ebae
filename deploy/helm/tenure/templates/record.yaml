{{- $name := include "tenure.name" . }}
# The pods write here that a cluster exists. The chart sets no data, so an upgrade leaves theirs alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-cluster
  {{- include "tenure.metadata" . | nindent 2 }}
