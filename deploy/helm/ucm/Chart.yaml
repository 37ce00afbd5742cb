apiVersion: v2
name: ucm
description: SGLang or vLLM servers that keep their KV cache in RAM, on SSDs and in a remote tier
type: application
version: 0.1.0
