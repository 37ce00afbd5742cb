# Eight servers with one GPU each. Every example works with either engine.
engine: sglang
image: registry.example.com/sglang-ucm:1
model: /models/Qwen3-8B
