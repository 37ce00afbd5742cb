"""How far honest pages lie from each other, and how far faulty ones do, as a recheck measures it.

`python -m benchmarks.recheck_tolerance` downloads three pretrained models, runs them in bf16 on one
CPU core for about seven minutes, and writes benchmarks/results/recheck_tolerance.md.

Chunks and batches are real. TP is imitated: each rank's share of a row-parallel layer is rounded
before the shares are added. So are the narrow types, by rounding the KV and the inputs of the
linear layers. The layers of experts are neither split nor rounded in that way.

An honest check compares one page between two servers that have each computed the whole prompt. A
faulty one computes a page after a stored prefix, as a recheck does.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from ucm.cache.comparison import LEAST_EQUAL_BYTES, TOLERANCES, distances

DENSE, BEFORE_TUNING = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
PAGE_SIZES = (16, 64)
FP8 = torch.float8_e4m3fn


class Precision(NamedTuple):
    name: str
    kv: torch.dtype = torch.bfloat16
    activation_bits: int = 16

    @property
    def tolerance(self) -> float:
        return TOLERANCES[min(self.activation_bits, 8 * self.kv.itemsize)]


class Server(NamedTuple):
    tp: int = 1
    chunk: int = 1024
    batch: int = 1


BF16, FP8_KV = Precision("bf16"), Precision("fp8 KV", FP8)
E5M2_KV = Precision("fp8 KV (e5m2)", torch.float8_e5m2)
ALL_FP8, FP4 = Precision("fp8 activations and KV", FP8, 8), Precision("fp4 activations", FP8, 4)
SERVERS = (Server(), Server(2, 256, 4), Server(8, 512, 2), Server(4, 200, 1))
RUNS = [(DENSE, each) for each in (BF16, FP8_KV, E5M2_KV, ALL_FP8, FP4)]
RUNS += [(EXPERTS, each) for each in (BF16, ALL_FP8)]

Finding = tuple[str, tuple[str, str], list[float]]  # its table, its row and its checks
Rows = dict[tuple[str, str], list[float]]


def _rounded(x: Tensor, bits: int) -> Tensor:
    """To fp8 with a scale for each token, or to fp4 with one for every 16 numbers."""
    if bits == 16:
        return x
    groups = x.float() if bits == 8 else x.float().unflatten(-1, (-1, 16))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / (448 if bits == 8 else 6)
    if bits == 8:
        return ((groups / scale).to(FP8).float() * scale).bfloat16()
    size = groups.abs() / scale
    step = scale * (0.5 + 0.5 * (size > 2) + (size > 4))
    return ((groups / step).round() * step).flatten(-2).bfloat16()


class Model:
    def __init__(self, name: str) -> None:
        self.body: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).model
        self.precision, self.tp, self.change = BF16, 1, 0.0
        for path, module in self.body.named_modules():
            if path.endswith(("o_proj", "down_proj")):
                module.forward = functools.partial(self._project, module.weight, True)
            elif path.endswith("_proj"):
                module.forward = functools.partial(self._project, module.weight, False)

    def _project(self, weight: Tensor, is_summed: bool, x: Tensor) -> Tensor:
        if self.change:
            weight = weight.lerp(weight.roll(1, 0), self.change)
        ranks, x = self.tp if is_summed else 1, _rounded(x, self.precision.activation_bits)
        shares = map(torch.nn.functional.linear, x.chunk(ranks, -1), weight.chunk(ranks, -1))
        return functools.reduce(torch.add, shares)

    def kv(self, prompts: Tensor, server: Server, before: Tensor | None = None) -> Tensor:
        """[prompts, layers, K and V, heads, tokens, width] of tokens that follow `before`."""
        if len(prompts) > server.batch:
            return torch.cat([self.kv(batch, server) for batch in prompts.split(server.batch)])
        cache: Any = DynamicCache()
        update, dtype, self.tp = cache.update, self.precision.kv, server.tp
        cache.update = lambda k, v, *rest: update(*(x.to(dtype).to(x) for x in (k, v)), *rest)
        for layer, both in enumerate(() if before is None else before.unbind(1)):
            update(both[:, 0], both[:, 1], layer)
        for chunk in prompts.split(server.chunk, dim=1):
            self.body(input_ids=chunk, past_key_values=cache, use_cache=True)
        layers = [torch.stack([layer.keys, layer.values], 1) for layer in cache.layers]
        return torch.stack(layers, 1)[..., -prompts.shape[1] :, :]


def _prompts(name: str, tokens: int) -> Tensor:
    """Prose, code, random tokens, and one sentence over and over."""
    texts = topics["types"], inspect.getsource(argparse)[9000:], "All work and no play. " * tokens
    prose, code, loop = AutoTokenizer.from_pretrained(name)([t[:9000] for t in texts]).input_ids
    noise = torch.randint(100, 40000, (tokens,), generator=torch.Generator().manual_seed(0))
    return torch.tensor([prose[:tokens], code[:tokens], noise.tolist(), loop[:tokens]])


def _checks(stored: Tensor, computed: Tensor) -> Iterator[float]:
    for size, pair in itertools.product(PAGE_SIZES, zip(stored, computed, strict=True)):
        pages = (each.unflatten(-2, (-1, size, 1)) for each in pair)
        yield from distances(*pages).amax((0, 1, 2, 4)).tolist()


def _equal_shares(stored: Tensor, computed: Tensor) -> list[float]:
    """As if the fp8 KV were packed. The first half of the layers is left out, as in a pipeline."""
    a, b = (each[:, each.shape[1] // 2 :].to(FP8).view(torch.uint8) for each in (stored, computed))
    pages = (a == b).unflatten(-2, (-1, 64)).float().mean((3, 5, 6))
    return pages.amax((1, 2)).flatten().tolist()


def _faults(
    model: Model, untuned: Model | None, prompts: Tensor, right: Tensor
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each fault's name, with the last 64 tokens as they are stored and as they are computed."""
    end, server = prompts.shape[1] - 64, Server(tp=2, batch=len(prompts))

    def recheck(stored: Tensor, by: Model = model, tokens: int = 64) -> tuple[Tensor, Tensor]:
        computed = by.kv(prompts[:, end : end + tokens], server, stored[..., :end, :])
        return stored[..., end : end + tokens, :], computed

    yield "Swapped heads", *recheck(right.roll(1, 3))
    yield "Swapped K and V", *recheck(right.flip(2))
    for name, span in [
        ("Another prompt's pages: the whole prefix", slice(0, end)),
        ("Another prompt's pages: the last 64 tokens of it", slice(end - 64, end)),
        ("Another prompt's pages: 64 early tokens", slice(128, 192)),
    ]:
        mixed = right.clone()
        mixed[..., span, :] = right.roll(1, 0)[..., span, :]
        yield name, *recheck(mixed)
    rope, frequencies = model.body.rotary_emb, model.body.rotary_emb.inv_freq
    rope.inv_freq = frequencies * 10.0 ** -torch.linspace(0, 1, len(frequencies) + 1)[:-1]
    yield "A RoPE base ten times as large", *recheck(right)
    rope.inv_freq = frequencies
    for name, change in [("Other weights", 1.0), ("Weights changed by 1%", 0.01)]:
        model.change = change
        yield name, *recheck(right)
    model.change = 0.0
    if untuned is not None:
        untuned.precision = model.precision
        yield "The same model before its fine-tuning", *recheck(right, untuned)


def _table(title: str, rows: Rows) -> Iterator[str]:
    yield f"\n| {title} | Checks | Least | Median | 99% | Most | Alarms |"
    yield "|---" * (title.count("|") + 7) + "|"
    for names, found in rows.items():
        values = torch.tensor(found)
        limit = next(each.tolerance for _, each in RUNS if each.name in names)
        alarms = values < LEAST_EQUAL_BYTES if "bytes" in title else values > limit
        spread = (f"{values.quantile(share):.3f}" for share in (0, 0.5, 0.99, 1))
        yield "| " + " | ".join([*names, f"{len(found):,}", *spread, f"{alarms.sum()}"]) + " |"


@torch.inference_mode()
def measure(name: str, precision: Precision) -> list[Finding]:
    torch.set_num_threads(1)
    model, prompts = Model(name), _prompts(name, 1024 if name == DENSE else 320)
    model.precision, kind = precision, precision.name
    computed = [model.kv(prompts, server) for server in SERVERS[: 4 if name == DENSE else 3]]
    found: list[Finding] = []

    def compare(table: str, row: tuple[str, str], what: str, *pair: Tensor) -> None:
        found.append((table, row, list(_checks(*pair))))
        if precision.kv is FP8:
            found.append(("packed", (what, kind), _equal_shares(*pair)))

    for pair in itertools.combinations(computed, 2):
        compare("honest", (name.partition("/")[2], precision.name), "Honest", *pair)
    if precision in (BF16, ALL_FP8, FP4):
        untuned = Model(BEFORE_TUNING) if name == DENSE else None
        for fault, *both in _faults(model, untuned, prompts, computed[0]):
            compare("faulty", (fault, kind), fault, *both)
    return found


def publish(found: Iterable[Finding]) -> None:
    tables: dict[str, Rows] = defaultdict(lambda: defaultdict(list))
    for table, row, values in found:
        tables[table][row] += values
    lines = [
        "# The distances that a recheck finds\n",
        "[The script](../recheck_tolerance.py) that wrote this page gives the method.",
        "A check is a page of 16 or 64 tokens. One token is in several checks, as pairs of servers",
        f"and both page sizes share it. An alarm is a distance above {TOLERANCES[16]} in bf16,",
        f"{TOLERANCES[8]} in fp8 and {TOLERANCES[4]} in fp4, or a share of equal bytes below",
        f"{LEAST_EQUAL_BYTES}. Those limits were chosen from these figures.",
        *_table("Honest pages of | Precision", tables["honest"]),
        *_table("Fault | Precision", tables["faulty"]),
        *_table("Share of equal bytes, for packed formats | Precision", tables["packed"]),
    ]
    Path(__file__).with_name("results").joinpath("recheck_tolerance.md").write_text(
        "\n".join(lines) + "\n"
    )


if __name__ == "__main__":
    publish(finding for each in RUNS for finding in measure(*each))
