{{- if .Values.trainer.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-trainer
  labels: &labels
    {{- include "nextpick.labels" . | nindent 4 }}
    app.kubernetes.io/component: trainer
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
      annotations:
        checksum/settings: {{ toJson .Values.settings | sha256sum }}
    spec:
      {{- include "nextpick.pod" . | nindent 6 }}
      {{- include "nextpick.scheduling" (list .Values .Values.trainer) | nindent 6 }}
      containers:
        - name: trainer
          image: {{ .Values.trainer.image | quote }}
          args: [train, --every, {{ .Values.trainer.every | quote }}, --models, {{ .Values.trainer.models | quote }}]
          {{- include "nextpick.container" . | nindent 10 }}
          env:
            - { name: NEXTPICK_LOG_FORMAT, value: json }
          resources: {{- toYaml .Values.trainer.resources | nindent 12 }}
{{- end }}
