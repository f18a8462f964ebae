{{/* A StatefulSet's name has room for 52 characters, since a hash is added to it in a label. */}}
{{- define "tenure.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-tenure") (contains "tenure" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "tenure.selector" -}}
app.kubernetes.io/name: tenure
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tenure.memberSelector" -}}
{{ include "tenure.selector" . }}
app.kubernetes.io/component: member
{{- end -}}

{{- define "tenure.backupSelector" -}}
{{ include "tenure.selector" . }}
app.kubernetes.io/component: backup
{{- end -}}

{{/* The namespace and labels of every object. */}}
{{- define "tenure.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tenure.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "tenure.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{- define "tenure.scheme" -}}
{{ ternary "https" "http" .Values.tls.enabled }}
{{- end -}}

{{- define "tenure.serviceHost" -}}
{{ include "tenure.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{- define "tenure.serviceURL" -}}
{{ include "tenure.scheme" . }}://{{ include "tenure.serviceHost" . }}:{{ .Values.ports.client }}
{{- end -}}

{{/* Each pod's host name is its own name, a dot and this. */}}
{{- define "tenure.podDomain" -}}
{{ include "tenure.name" . }}-headless.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{- define "tenure.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (print (include "tenure.name" .) "-tls") }}
{{- end -}}

{{- define "tenure.peerSecret" -}}
{{ .Values.tls.existingPeerSecret | default (print (include "tenure.name" .) "-peer-tls") }}
{{- end -}}

{{- define "tenure.rootSecret" -}}
{{ .Values.auth.existingSecret | default (print (include "tenure.name" .) "-root") }}
{{- end -}}

{{/* A user's text as one argument. Kubernetes would expand $(NAME) in it, and reads $$ as $. */}}
{{- define "tenure.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end -}}

{{/* What etcdctl, and Tenure's own commands, need in order to call the cluster as root. */}}
{{- define "tenure.clientEnv" -}}
{{- if .Values.tls.enabled }}
- {name: ETCDCTL_CACERT, value: /etc/tenure/tls/ca.crt}
{{- end }}
{{- if .Values.tls.clientCertAuth }}
- {name: ETCDCTL_CERT, value: /etc/tenure/tls/tls.crt}
- {name: ETCDCTL_KEY, value: /etc/tenure/tls/tls.key}
{{- end }}
{{- if .Values.auth.enabled }}
- {name: ETCDCTL_USER, value: root}
- name: ETCDCTL_PASSWORD
  valueFrom:
    secretKeyRef:
      name: {{ include "tenure.rootSecret" . | quote }}
      key: {{ .Values.auth.existingSecretKey | quote }}
{{- end }}
{{- end -}}

{{/* What the members' pods and the backup's have in common. */}}
{{- define "tenure.podSettings" -}}
# A Service called etcd would otherwise set variables that read as the server's settings.
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end -}}
