# Servers on all nodes share their pages through a bucket. Create the two Secrets first:
#   ucm secret | kubectl create secret generic ucm --from-file=secret=/dev/stdin
#   kubectl create secret generic bucket --from-env-file=aws.env
# aws.env has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. With a role, set `serviceAccountName` instead.
engine: vllm
image: registry.example.com/vllm-ucm:1
model: /models/Qwen3-32B
replicas: 16
gpus: 2
remote:
  url: s3://my-bucket/kv
  size: 50Ti
  secretName: ucm
envFromSecrets: [bucket]
