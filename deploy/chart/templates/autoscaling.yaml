{{- if .Values.autoscaling.enabled }}
{{- /* KEDA runs in another namespace, so a host without a domain is qualified with the namespace of the release. */}}
{{- $brokers := list }}
{{- range splitList "," (nospace .Values.settings.brokers) }}
{{- $brokers = append $brokers (regexReplaceAll "^([A-Za-z0-9-]+)(:[0-9]+)?$" . (printf "${1}.%s.svc${2}" $.Release.Namespace)) }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .Release.Name }}-worker
spec:
  scaleTargetRef:
    name: {{ .Release.Name }}-worker
  minReplicaCount: {{ .Values.worker.replicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  triggers:
    - type: kafka
      metadata:
        bootstrapServers: {{ .Values.autoscaling.brokers | default (join "," $brokers) | quote }}
        consumerGroup: {{ .Values.settings.prefix }}.workers
        topic: {{ .Values.settings.events_topic | default (printf "%s.events" .Values.settings.prefix) | quote }}
        lagThreshold: {{ .Values.autoscaling.lagPerWorker | int | quote }}
        offsetResetPolicy: earliest
      {{- with .Values.autoscaling.authentication }}
      authenticationRef: { name: {{ . }} }
      {{- end }}
{{- end }}
