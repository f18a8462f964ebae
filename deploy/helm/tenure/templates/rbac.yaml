{{- $name := include "tenure.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  {{- include "tenure.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  {{- include "tenure.metadata" . | nindent 2 }}
rules:
  # To tell a scale-down from a restart.
  - apiGroups: [apps]
    resources: [statefulsets/scale]
    resourceNames: [{{ quote $name }}]
    verbs: [get]
  # To found the cluster only once.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ $name }}-cluster]
    verbs: [get, patch]
  # To notice the volumes of an earlier, larger installation.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ quote $name }}
  {{- include "tenure.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ quote .Release.Namespace }}}
