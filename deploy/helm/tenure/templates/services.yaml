# Clients, and members that join, reach the pods that are ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tenure.name" . | quote }}
  {{- include "tenure.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "tenure.memberSelector" . | nindent 4 }}
  ports:
    - {name: client, port: {{ .Values.ports.client }}, targetPort: client}
---
# Each pod has a name here, even while it starts or is being scaled away.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tenure.name" . }}-headless
  {{- include "tenure.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "tenure.memberSelector" . | nindent 4 }}
  ports:
    - {name: client, port: {{ .Values.ports.client }}, targetPort: client}
    - {name: peer, port: {{ .Values.ports.peer }}, targetPort: peer}
    - {name: metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics}
