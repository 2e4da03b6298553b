# Becomes nextpick.toml. Workers and trainer share the store, so it is S3, or a claim named below.
settings:
  brokers: kafka:9092
  prefix: nextpick
  store: s3://nextpick/store

# An existing Secret whose keys become variables. It needs NEXTPICK_HTTP_TOKEN, and may hold
# NEXTPICK_SASL_PASSWORD and the AWS_ variables.
secret: nextpick
# An existing Secret of certificates, mounted at /tls.
tlsSecret: ""
# An existing ReadWriteMany claim, mounted at /store.
storeClaim: ""

serviceAccount:
  create: false
  # Defaults to the release's name with `create`, and to the namespace's default account without.
  name: ""
  # Of the created account, such as eks.amazonaws.com/role-arn for access to S3 and MSK.
  annotations: {}
# For example: [{ name: registry-credentials }]
imagePullSecrets: []

# These apply to all pods. The same key under `worker` or `trainer` replaces the value for those pods.
nodeSelector: {}
tolerations: []
affinity: {}

worker:
  image: nextpick-worker:0.1.0
  replicas: 2
  # With the gpu-worker image, set cuda here and add nvidia.com/gpu to the limits.
  device: auto
  # The volume for sessions and profiles, as any volume source. The default is an emptyDir, so a new pod rebuilds
  # its partitions from Kafka. The pods of a node can share a hostPath that user 1000 can write, which outlives them:
  # { hostPath: { path: /var/lib/nextpick } }
  stateVolume: {}
  # An upper limit, which must exceed the 5 s preStop pause plus the drain timeout (13 s plus settings.group_timeout).
  terminationGracePeriodSeconds: 90
  resources:
    requests: { cpu: "1", memory: 1Gi }
    limits: { memory: 2Gi }

trainer:
  enabled: true
  image: nextpick-trainer:0.1.0
  every: 1h
  models: all
  resources:
    requests: { cpu: "2", memory: 4Gi }
    limits: { memory: 8Gi }

# Scaling on lag. Needs KEDA.
autoscaling:
  enabled: false
  # Workers beyond the partitions of the events topic have no work.
  maxReplicas: 4
  lagPerWorker: 5000
  # The name of a TriggerAuthentication, for a cluster with TLS or SASL.
  authentication: ""
  # The brokers as KEDA reaches them from its own namespace. Defaults to settings.brokers, with kafka:9092 qualified as
  # kafka.NAMESPACE.svc:9092. The addresses that the brokers advertise must resolve there too.
  brokers: ""

# A PodMonitor and the alert rules. Needs the Prometheus Operator.
monitoring:
  enabled: false
  # Added to both, for Prometheus to select them. kube-prometheus-stack needs { release: ITS_RELEASE_NAME }.
  labels: {}
