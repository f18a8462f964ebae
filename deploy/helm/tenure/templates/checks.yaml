{{- /* The mistakes that a schema cannot put into words. This file makes no object. */ -}}
{{- $v := .Values -}}
{{- $name := include "tenure.name" . -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $name) -}}
  {{- fail (printf "%q cannot name a Service: set fullnameOverride to lower-case letters, digits and dashes, starting with a letter" $name) -}}
{{- end -}}
{{- if ne 3 (list (int $v.ports.client) (int $v.ports.peer) (int $v.ports.metrics) | uniq | len) -}}
  {{- fail "ports.client, ports.peer and ports.metrics must differ" -}}
{{- end -}}
{{- if and (eq $v.autoCompaction.mode "revision") (regexMatch "[hms]" (toString $v.autoCompaction.retention)) -}}
  {{- fail "autoCompaction.retention must be a number of revisions when autoCompaction.mode is revision" -}}
{{- end -}}
{{- if and (not $v.tls.enabled) (or $v.tls.existingSecret $v.tls.existingPeerSecret $v.tls.clientCertAuth) -}}
  {{- fail "tls.existingSecret, tls.existingPeerSecret and tls.clientCertAuth need tls.enabled" -}}
{{- end -}}
{{- if and $v.tls.clientCertAuth (not $v.tls.existingSecret) -}}
  {{- fail "tls.clientCertAuth needs tls.existingSecret: the chart keeps no key with which to sign your clients' certificates" -}}
{{- end -}}
{{- if and $v.auth.rootPassword $v.auth.existingSecret -}}
  {{- fail "set only one of auth.rootPassword and auth.existingSecret" -}}
{{- end -}}
{{- if gt (len $v.auth.rootPassword) 72 -}}
  {{- fail "auth.rootPassword must be at most 72 bytes" -}}
{{- end -}}
{{- range $label, $_ := $v.podLabels -}}
  {{- if hasKey (include "tenure.memberSelector" $ | fromYaml) $label -}}
    {{- fail (printf "podLabels cannot set %s, by which the chart finds its pods" $label) -}}
  {{- end -}}
{{- end -}}
{{- range $v.extraArgs -}}
  {{- $flag := regexFind "^--[-a-z0-9]+" . -}}
  {{- if regexMatch "^--(name|data-dir|config-file|statefulset|join|force-new-cluster|initial-.*|discovery-.*|advertise-client-urls|listen-(client|peer|metrics)-urls)$" $flag -}}
    {{- fail (printf "extraArgs cannot set %s: the chart decides who each member is and how it finds the others" $flag) -}}
  {{- end -}}
{{- end -}}
{{- if $v.backup.enabled -}}
  {{- if not $v.backup.target -}}
    {{- fail "backup.enabled needs backup.target: s3://bucket/prefix, or /backup with backup.existingClaim" -}}
  {{- end -}}
  {{- if and (hasPrefix "/" $v.backup.target) (not $v.backup.existingClaim) -}}
    {{- fail "a backup.target under /backup needs backup.existingClaim, or the backup would end with its pod" -}}
  {{- end -}}
{{- end -}}
