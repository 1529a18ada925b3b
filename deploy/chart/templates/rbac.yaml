{{- $role := ternary "ClusterRole" "Role" .Values.clusterWide }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shoal-operator
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata:
  name: shoal-operator
  {{- if not .Values.clusterWide }}
  namespace: {{ .Release.Namespace | quote }}
  {{- end }}
rules:
  - {apiGroups: [shoal.dev], resources: [elasticjobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [shoal.dev], resources: [elasticjobs/status, elasticjobs/scale], verbs: [patch]}
  - {apiGroups: [shoal.dev], resources: [elasticjobs/finalizers], verbs: [update]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs], verbs: [get, list, watch]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs/status], verbs: [patch]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete]}
  - apiGroups: [""]
    resources: [services, secrets, serviceaccounts, persistentvolumeclaims]
    verbs: [get, create]
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [get, create]}
  {{- with .Values.gangScheduling }}
  - apiGroups: [{{ eq . "volcano" | ternary "scheduling.volcano.sh" "scheduling.x-k8s.io" }}]
    resources: [podgroups]
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: shoal-operator
  {{- if not .Values.clusterWide }}
  namespace: {{ .Release.Namespace | quote }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: shoal-operator}
subjects:
  - {kind: ServiceAccount, name: shoal-operator, namespace: {{ .Release.Namespace | quote }}}
{{- if .Values.clusterWide }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shoal-user
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [shoal.dev]
    resources: [elasticjobs, elasticjobs/scale]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [kubeflow.org]
    resources: [mpijobs, mpijobs/scale]
    verbs: [get, list, watch, create, update, patch, delete]
{{- end }}
