"""The SGLang integration. `ucm_direct_linker.UcmDirectLinker` is its centre."""
