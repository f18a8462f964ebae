{{- /* A Secret that the chart has made is read back, so that an upgrade does not change it. */ -}}
{{- define "tenure.certificate" }}
{{- $data := (lookup "v1" "Secret" .root.Release.Namespace .secret).data }}
{{- /* A certificate that was made for other names is made again. */}}
{{- $names := join "," .names | b64enc }}
{{- if ne $names (get ($data | default dict) "names") }}
{{- $authority := genCA (include "tenure.name" .root | printf "%s authority") 3650 }}
{{- $issued := genSignedCert (include "tenure.name" .root | printf "%s member") .addresses .names 3650 $authority }}
{{- $data = dict "names" $names "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ quote .secret }}
  {{- include "tenure.metadata" .root | nindent 2 }}
data: {{ toJson $data }}
{{- end }}

{{- $name := include "tenure.name" . }}
{{- $pods := print "*." (include "tenure.podDomain" .) }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $inNamespace := print $name "." .Release.Namespace }}
{{- $names := concat (list (include "tenure.serviceHost" .) (print $inNamespace ".svc") $inNamespace $name $pods "localhost") .Values.tls.extraNames }}
{{- include "tenure.certificate" (dict "root" . "secret" (include "tenure.tlsSecret" .) "names" $names "addresses" (list "127.0.0.1" "::1")) }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingPeerSecret) }}
{{- include "tenure.certificate" (dict "root" . "secret" (include "tenure.peerSecret" .) "names" (list $pods) "addresses" list) }}
{{- end }}

{{- if and .Values.auth.enabled (not .Values.auth.existingSecret) }}
{{- $secret := include "tenure.rootSecret" . }}
{{- $key := .Values.auth.existingSecretKey }}
{{- $kept := get ((lookup "v1" "Secret" .Release.Namespace $secret).data | default dict) $key }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $secret }}
  {{- include "tenure.metadata" . | nindent 2 }}
  annotations:
    # The volumes outlast an uninstall, and this is the password of the data on them.
    helm.sh/resource-policy: keep
data:
  {{ quote $key }}: {{ b64enc .Values.auth.rootPassword | default $kept | default (randAlphaNum 32 | b64enc) | quote }}
{{- end }}
