apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- include "nextpick.workerLabels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.worker.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "nextpick.workerLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "nextpick.workerLabels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ toJson .Values.settings | sha256sum }}
    spec:
      {{- include "nextpick.pod" . | nindent 6 }}
        - {{ .Values.worker.stateVolume | default (dict "emptyDir" dict) | merge (dict "name" "state") | toJson }}
      {{- include "nextpick.scheduling" (list .Values .Values.worker) | nindent 6 }}
      terminationGracePeriodSeconds: {{ .Values.worker.terminationGracePeriodSeconds }}
      containers:
        - name: worker
          image: {{ .Values.worker.image | quote }}
          # [::] listens on both IPv4 and IPv6.
          args: [worker, --http, "[::]:8000", --device, {{ .Values.worker.device | quote }}]
          {{- include "nextpick.container" . | nindent 10 }}
            - { name: state, mountPath: /state }
          env:
            - { name: NEXTPICK_STATE_DIRECTORY, value: /state }
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            # The worker adds the brackets that an IPv6 address needs.
            - { name: NEXTPICK_ADVERTISE, value: "$(POD_IP):8000" }
            - { name: NEXTPICK_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 300
          # Every worker is unready for the moment of a rebalance, which must not empty the Service.
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 6
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Lets the Service stop sending requests before the worker stops taking them.
            preStop:
              exec: { command: [sleep, "5"] }
          resources: {{- toYaml .Values.worker.resources | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "nextpick.workerLabels" . | nindent 4 }}
spec:
  selector: {{- include "nextpick.workerLabels" . | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "nextpick.workerLabels" . | nindent 6 }}
