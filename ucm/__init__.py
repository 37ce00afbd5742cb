"""KV-cache offload for SGLang."""
