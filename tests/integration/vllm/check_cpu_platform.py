"""The kernels that let vLLM run on a CPU. It runs as check_layouts.py does."""

import torch

from ucm.cpu_platform.vllm.attention import cpu_attention_with_kv_cache


def test_attention_reads_only_the_requests_own_blocks():
    """The larger pool repeats one block so often that no machine could copy it."""
    block, query = torch.randn(1, 2, 16, 8), torch.randn(1, 4, 8)
    batch = torch.tensor([0, 1]), torch.tensor([20]), 1.0, True, None, 0, torch.tensor([[1, 2]])
    outputs = []
    for blocks in (3, 1 << 40):
        pool, out = block.expand(blocks, -1, -1, -1), torch.zeros(1, 4, 8)
        cpu_attention_with_kv_cache(query, pool, pool, out, *batch, 0, None, None, None, 1, 1, "")
        outputs.append(out)
    assert outputs[0].any() and torch.equal(*outputs)
