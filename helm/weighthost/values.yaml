# sidecar: a Deployment of your application, with a daemon in each pod.
# daemonSet: a daemon on each node, for any pod there that mounts its socket directory.
mode: sidecar

# Built from the Dockerfile, or any image with weighthostd and weightctl on its PATH.
image:
  repository: weighthost
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Loaded before the application starts, by name.
#   resnet:
#     source: vision/resnet.pt2             # in modelVolume; an absolute path is in the image
#   gpt2:
#     source: hf://openai-community/gpt2
#     dtype: bfloat16
#   llama:
#     source: s3://models/llama             # or gs://, az:// or https://
# Also: weights, key, variant, subfolder, devices, handles, pin, attachUsers, attachGroups,
# loadUsers and loadGroups.
models: {}

# A Kubernetes volume source, without a name. Only the daemon mounts it, read-only.
#   persistentVolumeClaim:
#     claimName: models
#     readOnly: true
modelVolume: {}

# A volume source that uid 10700 can write, one for each pod, where published weights are kept.
# Default: for a sidecar an emptyDir, which lasts as long as the pod. For a daemonSet with
# prepareHostPath, a directory under /var/lib/weighthost on the node.
stateVolume: {}

hub:
  # A Secret of yours, for private and gated models. Only the daemon sees it.
  tokenSecret:
    name: ""
    key: token
  # A volume source that uid 10700 can write. Default: an emptyDir, so each pod downloads.
  cacheVolume: {}

storage:
  # A Secret of yours whose keys become the daemon's variables, such as AWS_ACCESS_KEY_ID. Only the
  # daemon sees it. With a workload identity, set podSpec.serviceAccountName instead.
  credentialsSecret: ""

gpu:
  # claim: the pod's containers share one GPU by a resource claim (Kubernetes 1.34; sidecar only).
  # runtimeClass: they see visibleDevices, and the scheduler knows nothing of it.
  # none: the CPU only.
  mode: claim
  # For claim.
  deviceClassName: gpu.nvidia.com
  # For runtimeClass. The devices are all, or indices or UUIDs with commas between.
  # An empty runtimeClassName is for nodes whose default runtime is NVIDIA's.
  runtimeClassName: nvidia
  visibleDevices: all

# The most that the daemon may hold in weights, such as 20Gi.
budget:
  # On each GPU. May be a percentage. Default: no budget.
  gpu: ""
  # In host memory. Default: 4Gi if gpu.mode is none, else 1Gi.
  cpu: ""
  # In host memory, for models parked off a GPU.
  parked: 0

daemon:
  # The memory request and limit default to budget.cpu + budget.parked + memoryOverhead.
  resources:
    requests:
      cpu: 100m
  # For the daemon and its loaders. Default: 1Gi if gpu.mode is none, else 2Gi.
  memoryOverhead: ""
  # The daemon is restarted if it takes longer than this to answer. Loading the models may take longer.
  startupTimeoutSeconds: 600
  # text or json.
  logFormat: text
  # The daemon's own limits: clients and leasesPerUser.
  limits: {}
  # More variables, as in a container: HF_ENDPOINT or HTTPS_PROXY, for example.
  env: []

metrics:
  # Opens a port, with no authentication, for /metrics, /healthz and /readyz.
  enabled: false
  port: 9464
  # For the Prometheus Operator. It opens the port too.
  podMonitor:
    enabled: false
    # Default: Prometheus's.
    interval: ""
    labels: {}

# For mode sidecar.
# A program that is not edited shares its weights with `command: [weightctl, run, --, ...]`.
# Beyond the daemon's build_share it needs the right to load: `securityContext: {runAsGroup: 10702}`.
application:
  # Kubernetes containers. One that names no image runs the image above.
  # Default: one idle container, app, to try things in.
  containers: []
  replicas: 1
  # The Deployment's. Default: a rolling update. With a GPU, an old pod ends before a new one starts.
  strategy: {}

# For mode daemonSet.
daemonSet:
  # The socket directory on the node. Each release needs its own.
  hostPath: /run/weighthost
  # The kubelet makes that directory root's, so an init container hands it to the daemon's group,
  # as uid 0 with no capabilities. Turn this off where the node has it ready for uid 10700.
  prepareHostPath: true
  # How many nodes are updated at once: a number or a percentage.
  maxUnavailable: 1

podLabels: {}
podAnnotations: {}
# Any other field of the pod's spec: nodeSelector, tolerations, volumes, imagePullSecrets.
podSpec:
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile:
      type: RuntimeDefault
