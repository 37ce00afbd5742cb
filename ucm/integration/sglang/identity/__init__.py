"""What SGLang adds to `ucm.identity`: its arguments, its loaders and its weight updates."""
