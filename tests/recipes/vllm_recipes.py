"""The launch commands that vLLM's recipes recommend."""

RECIPES = []
