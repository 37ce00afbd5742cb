"""The self-check against counting each byte."""

import random

import pytest
import torch

from ucm.integration import coverage


def some_view(memory, generator):
    shape = [generator.randint(1, 4) for _ in range(3)]
    strides = [generator.choice([1, 2, 3, 4, 8, 16, 32]) for _ in shape]
    return memory.as_strided(shape, strides, generator.randrange(100))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64])
def test_it_agrees_with_a_count_of_every_element(dtype):
    generator, memory, seen = random.Random(0), torch.arange(512, dtype=dtype), set()
    for _ in range(1500):
        views = [some_view(memory, generator) for _ in range(generator.randint(1, 2))]
        start = views[0].storage_offset()
        tensor = generator.choice([views[0][:1], memory[start : start + generator.randint(1, 9)]])
        held = [element for view in views for element in view.flatten().tolist()]
        left_out = len(set(tensor.flatten().tolist()) - set(held)) * dtype.itemsize
        expected = f"{left_out} bytes of kv are in no block" if left_out else None
        expected = "two of its blocks overlap" if len(set(held)) < len(held) else expected
        assert coverage.problem({"kv": tensor}, views) == expected
        seen.add(expected and expected.split()[-1])
    assert seen == {None, "block", "overlap"}
