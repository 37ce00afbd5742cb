# SGLang servers with one GPU each. All pods on a node share one RAM tier and one SSD tier.
# Replace IMAGE and MODEL, set the sizes for your nodes, and create /nvme/kv on their SSDs.
# The Helm chart in deploy/helm/ucm does more, and docs/kubernetes.md explains both.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  replicas: 8
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
    spec:
      # Only eight pods together request the whole RAM tier, so they must fill a node.
      affinity:
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {app: sglang}}
      terminationGracePeriodSeconds: 60
      # An id below 1000 is a system user's, whose files systemd does not delete at a logout.
      securityContext: {runAsUser: 900, runAsGroup: 900}
      initContainers:
        # The node's folders belong to root at first.
        - name: own-the-cache-folders
          image: IMAGE
          command: [chown, "900:900", /ram, /kv]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: ram, mountPath: /ram}
            - {name: kv, mountPath: /kv}
      containers:
        - name: sglang
          image: IMAGE
          command: [python, -m, sglang.launch_server, --model-path, /models/MODEL, --host, 0.0.0.0,
                    --port, "30000", --enable-metrics]
          ports:
            - {name: http, containerPort: 30000}
          startupProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 25, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 25}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 25, failureThreshold: 18}
          env:
            - {name: ENABLE_UCM_PATCH, value: "1"}
            - {name: HOME, value: /scratch}
            - {name: USER, value: ucm}
            # Both sizes are for the whole node, not for each pod.
            - {name: UCM_HOST_PATH, value: /ram}
            - {name: UCM_HOST_SIZE, value: 512GiB}
            - {name: UCM_DISK_PATH, value: /kv}
            - {name: UCM_DISK_SIZE, value: 8TiB}
            - {name: UCM_ON_ERROR, value: bypass}
          resources:
            # The pod that starts first is charged for the whole RAM tier, so every limit has room
            # for it. The request is the engine's own memory plus an eighth of the tier.
            requests: {memory: 128Gi}
            limits: {nvidia.com/gpu: 1, memory: 576Gi}
          volumeMounts:
            - {name: ram, mountPath: /ram}
            - {name: kv, mountPath: /kv}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: ram, hostPath: {path: /dev/shm/kv, type: DirectoryOrCreate}}
        - {name: kv, hostPath: {path: /nvme/kv, type: Directory}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}  # for NCCL and the engine
        - {name: models, hostPath: {path: /models, type: Directory}}
        - {name: scratch, emptyDir: {}}
