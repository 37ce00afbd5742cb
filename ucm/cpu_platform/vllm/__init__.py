"""A vLLM platform of plain PyTorch operators, so that the real server runs without a GPU.

`ucm.cli.engines` puts this folder on the server's path as a package of its own. Loading it imports
nothing else of ucm. The scheduler, the block manager and the model runner remain vLLM's; only the
compiled operators that the CUDA wheel lacks are replaced. Speculative decoding does not run here.
"""


def activate() -> str:
    """The `vllm.platform_plugins` entry point."""
    return f"{__name__}.platform.PlainTorchPlatform"
