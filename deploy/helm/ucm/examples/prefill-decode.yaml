# Separate prefill and decode servers, in front of which you run your engine's router.
# The remote tier carries what a decode server has generated to the prefill server of the next turn.
engine: vllm
image: registry.example.com/vllm-ucm:1
model: /models/Qwen3-32B
disaggregation:
  enabled: true
  prefill: {replicas: 2, gpus: 4}
  # An SGLang decode server stores pages only with args: [--disaggregation-decode-enable-radix-cache]
  decode: {replicas: 2, gpus: 4}
remote:
  url: redis://valkey:6379
  secretName: ucm # as in remote.yaml
# extraResources: {rdma/hca: 1}  # under the name that your cluster gives its network cards
