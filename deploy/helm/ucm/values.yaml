# The defaults suit nodes with eight GPUs and 2 TiB of RAM. docs/kubernetes.md explains the chart.
# A size is a whole number with Mi, Gi or Ti. In `args` and `env`, quote numbers and words like "off".

engine: sglang # or vllm
image: "" # Required: your engine's image, with ucm installed.
model: "" # Required: a folder such as /models/Qwen3-32B, or a name that the engine downloads.
args: [] # More flags for the engine. They come last, so they win over the chart's.
env: {} # More variables, such as ucm's other settings.
envFromSecrets: [] # The names of Secrets whose keys become variables, such as HF_TOKEN.
port: 8000

replicas: 8
gpus: 1 # for each pod
nodes: 1 # for each replica. More than 1 needs LeaderWorkerSet in the cluster.
# What the engine itself requests for each GPU.
cpusPerGpu: 8
memoryPerGpu: 128Gi
extraResources: {} # for each pod, such as {rdma/hca: 1}

# With `enabled`, there are prefill and decode servers in place of the plain ones. Each kind can have
# its own `replicas`, `gpus` and `nodes`, and `args` that follow the common ones.
disaggregation:
  enabled: false
  prefill: {}
  decode: {}

# All pods on a node share these two tiers, so both sizes are for the whole node.
ram:
  size: 768Gi
  path: /dev/shm/kv
  # A DaemonSet requests this memory and reserves it on every selected node. Switch that off if
  # another release does so there already.
  reserve: true
ssd:
  size: 80% # of the folders' file systems, or a size
  paths: [/nvme/kv] # One existing folder on each drive. With none, there is no SSD tier.

remote:
  url: "" # If it has a password, give UCM_REMOTE_URL through `envFromSecrets` instead.
  size: "" # for the whole fleet
  secretName: "" # A Secret whose key `secret` holds the output of `ucm secret`.

onError: bypass # A server that cannot open the cache serves without it. `stop` ends it instead.

# What is mounted at /models: a PersistentVolumeClaim if you name one, or else a folder of the node.
models:
  claimName: ""
  hostPath: /models

monitoring: # These need the Prometheus Operator.
  podMonitor: false
  rules: false # They cover all servers, so one release is enough.
  labels: {} # by which your Prometheus selects both

# The nodes that have the SSD folders, and whose RAM the cache may take.
nodeSelector:
  ucm-cache: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
user: 900 # An id below 1000 is a system user's, whose files systemd does not delete at a logout.
startupMinutes: 60 # how long a server may take to load
shutdownSeconds: 120 # how long it may take to finish its requests and writes
imagePullSecrets: [] # names
serviceAccountName: ""
podAnnotations: {}
volumes: []
volumeMounts: []
