# SGLang servers with one GPU each. All pods on a node share one RAM tier and one SSD tier.
# Replace IMAGE and MODEL, and set the sizes for your nodes. docs/operating.md explains the rest.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  replicas: 8
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels: {app: sglang}
    spec:
      terminationGracePeriodSeconds: 60
      # An id below 1000 is a system user's, whose files systemd does not delete at a logout.
      securityContext: {runAsUser: 900, runAsGroup: 900}
      initContainers:
        # Kubernetes creates the node's folders for root.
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
          command: [python, -m, sglang.launch_server, --model-path, /models/MODEL, --host, 0.0.0.0]
          env:
            - {name: ENABLE_UCM_PATCH, value: "1"}
            - {name: HOME, value: /scratch}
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
        - {name: kv, hostPath: {path: /nvme/kv, type: DirectoryOrCreate}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}  # for NCCL and the engine
        - {name: models, hostPath: {path: /models, type: Directory}}
        - {name: scratch, emptyDir: {}}
