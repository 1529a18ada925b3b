apiVersion: apps/v1
kind: Deployment
metadata:
  name: shoal-operator
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: shoal-operator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shoal-operator}
    spec:
      serviceAccountName: shoal-operator
      terminationGracePeriodSeconds: 2
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ required "give --set image=IMAGE, one with Shoal installed" .Values.image | quote }}
          command:
            - shoal
            - operator
            - run
            {{- if not .Values.clusterWide }}
            - --namespace
            - {{ .Release.Namespace | quote }}
            {{- end }}
            {{- with .Values.gangScheduling }}
            - --gang-scheduling
            - {{ quote . }}
            {{- end }}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
