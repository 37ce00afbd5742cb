# Two replicas, each with TP 16 across two nodes. The cluster needs LeaderWorkerSet.
engine: sglang
image: registry.example.com/sglang-ucm:1
model: /models/DeepSeek-V3
replicas: 2
nodes: 2
gpus: 8
# extraResources: {rdma/hca: 1}  # under the name that your cluster gives its network cards
