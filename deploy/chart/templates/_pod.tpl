{{- define "nextpick.labels" -}}
app.kubernetes.io/name: nextpick
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "nextpick.workerLabels" -}}
{{ include "nextpick.labels" . }}
app.kubernetes.io/component: worker
{{- end }}

{{- define "nextpick.serviceAccountName" -}}
{{ .Values.serviceAccount.name | default (ternary .Release.Name "default" .Values.serviceAccount.create) }}
{{- end }}

{{/* The scheduling fields of a pod. The context is a list of .Values and the role's values, which take precedence. */}}
{{- define "nextpick.scheduling" -}}
{{- range $field := list "nodeSelector" "tolerations" "affinity" }}
{{- with get (last $) $field | default (get (first $) $field) }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* This ends with `volumes`, and the next template with `volumeMounts`, so that a role can add its own. */}}
{{- define "nextpick.pod" -}}
serviceAccountName: {{ include "nextpick.serviceAccountName" . | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  fsGroup: 1000
  seccompProfile: { type: RuntimeDefault }
volumes:
  - { name: settings, configMap: { name: {{ .Release.Name }} } }
  - { name: scratch, emptyDir: {} }
  {{- with .Values.tlsSecret }}
  - { name: tls, secret: { secretName: {{ . }} } }
  {{- end }}
  {{- with .Values.storeClaim }}
  - { name: store, persistentVolumeClaim: { claimName: {{ . }} } }
  {{- end }}
{{- end }}

{{- define "nextpick.container" -}}
workingDir: /settings
envFrom:
  - secretRef: { name: {{ .Values.secret }} }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
volumeMounts:
  - { name: settings, mountPath: /settings }
  - { name: scratch, mountPath: /tmp }
  {{- if .Values.tlsSecret }}
  - { name: tls, mountPath: /tls }
  {{- end }}
  {{- if .Values.storeClaim }}
  - { name: store, mountPath: /store }
  {{- end }}
{{- end }}
