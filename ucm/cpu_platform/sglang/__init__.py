"""An SGLang platform of plain PyTorch operators, so that the real server runs without a GPU.

`ucm.cli.engines` puts this folder on the server's path as the package `ucm_cpu_platform`. It uses
nothing else of ucm and imports its own modules relatively: SGLang resolves its platform while it
is itself being imported, which is too early for the linker's patches.
"""


def activate() -> str:
    """The `sglang.srt.platforms` entry point."""
    return f"{__name__}.platform.PlainTorchPlatform"
