apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "nextpick.labels" . | nindent 4 }}
data:
  nextpick.toml: {{ toToml .Values.settings | quote }}
