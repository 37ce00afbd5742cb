"""`ucm simulate`: hit rate against cache size for a request trace."""

from __future__ import annotations

import re
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import click

from ucm.analysis import sizing
from ucm.analysis.trace import TraceInput, files_of, read_trace
from ucm.cli.common import (
    OUTPUT_FILE,
    BadUsage,
    console,
    count,
    json_option,
    print_json,
    progress,
    read_progress,
    refuse_to_overwrite,
    table,
)
from ucm.units import GIB, format_size, parse_size

_POSITIVE = click.IntRange(min=1, max=1 << 32)
_BAR_COLUMNS = 30
_GEOMETRY = "--model, or --layers with --kv-heads and --head-dim, or --bytes-per-token"
_UNSHARED = (
    "parts of this trace may share no ids, so the hit rates can be too low. They were written "
    "under different secrets or model names, or by an earlier version of ucm."
)


class _Size(NamedTuple):
    block_tokens: int | None
    token_bytes: int | None
    basis: str | None  # where the bytes come from, and what they assume

    @property
    def block_bytes(self) -> int | None:
        return (self.block_tokens or 0) * (self.token_bytes or 0) or None


def _split(values: tuple[str, ...]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",")]


def _block_counts(_ctx: click.Context, _option: object, values: tuple[str, ...]) -> list[int]:
    for item in _split(values):
        if not re.fullmatch(r"[1-9][0-9]{0,14}", item.replace("_", "")):
            raise click.BadParameter(
                f"{item!r} is not a positive whole number. Commas separate sizes, as in 2000,6000."
            )
    return [int(item.replace("_", "")) for item in _split(values)]


def _sizes(_ctx: click.Context, _option: object, values: tuple[str, ...]) -> list[int]:
    sizes = []
    for item in _split(values):
        try:
            if not item[-1:].isalpha():
                raise ValueError("each size needs a unit, as in 64GiB,1.5TiB")
            sizes.append(parse_size(item))
        except ValueError as error:
            raise click.BadParameter(f"{item!r}: {error}.") from None
    return sizes


@click.command()
@click.argument(
    "paths",
    metavar="TRACE...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, allow_dash=True),
)
@click.option(
    "--capacity-blocks",
    metavar="N[,N...]",
    multiple=True,
    callback=_block_counts,
    help="Cache sizes in the trace's blocks. By default, they double until the whole trace fits.",
)
@click.option(
    "--capacity",
    metavar="SIZE[,SIZE...]",
    multiple=True,
    callback=_sizes,
    help="Cache sizes such as 64GiB,1TiB. They need a server's trace, or a way to size a token.",
)
@click.option(
    "--model",
    type=click.Path(path_type=Path),
    help="A config.json, or its folder, for a trace that does not give the size of a page.",
)
@click.option("--layers", type=_POSITIVE, metavar="N", help="Attention layers.")
@click.option("--kv-heads", type=_POSITIVE, metavar="N", help="KV heads, over all ranks.")
@click.option("--head-dim", type=_POSITIVE, metavar="N", help="The dimension of a head.")
@click.option(
    "--kv-dtype",
    type=click.Choice(list(sizing.DTYPE_BYTES), case_sensitive=False),
    help="The KV cache's type, for a size that is worked out from the model.  [default: bf16]",
)
@click.option("--bytes-per-token", type=_POSITIVE, metavar="N", help="KV bytes of one token.")
@click.option(
    "--block-tokens",
    type=_POSITIVE,
    metavar="N",
    help="Tokens in a block of the trace. By default, inferred from its input_length.",
)
@click.option("--plot", type=OUTPUT_FILE, metavar="FILE.svg", help="Also draw the curve.")
@json_option
def command(
    paths: tuple[str, ...],
    capacity_blocks: list[int],
    capacity: list[int],
    model: Path | None,
    layers: int | None,
    kv_heads: int | None,
    head_dim: int | None,
    kv_dtype: str | None,
    bytes_per_token: int | None,
    block_tokens: int | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay a request trace through the store's eviction code, to size the tiers.

    TRACE is the folder that a server's UCM_TRACE_PATH names, or a file with one request a line, as
    in {"hash_ids": [0, 1, 2]}, with one id for each block of the prompt. A file may be compressed,
    and - is standard input. All files are merged by time, as if one cache had served them, so
    give every host's folder to size a remote tier.

    The replay ignores concurrent requests, kept pages and expiry, and treats every model as plain
    attention. Only a server's own trace has generated tokens and the real size of a page. Under
    vLLM, such a trace tells prompts apart by their first image only.

    \b
    ucm simulate /var/log/ucm-trace
    ucm simulate traces/host-1 traces/host-2 --capacity 4TiB,16TiB
    ucm simulate trace.jsonl --capacity-blocks 2000,6000,20000
    ucm simulate trace.jsonl --model ./Qwen3-32B --capacity 256GiB,1TiB --plot sizes.svg
    """
    if plot and plot.suffix.lower() != ".svg":
        raise BadUsage(f"The plot is SVG: name it {plot.stem}.svg.")
    files = [file for path in paths for file in files_of(path)]
    refuse_to_overwrite(plot, files)
    shape = layers, kv_heads, head_dim
    if sum(map(bool, (model, any(shape), bytes_per_token))) > 1:
        raise BadUsage(f"Give the geometry in one way only: {_GEOMETRY}.")
    if any(shape) and not all(shape):
        raise BadUsage("--layers, --kv-heads and --head-dim go together: give all three.")
    with read_progress(files) as on_read:
        trace = read_trace(*paths, on_read=on_read)
    if not trace.is_in_time_order:
        click.echo("Warning: timestamps go backwards. Requests run in file order.", err=True)
    if not trace.shares_ids:
        click.echo(f"Warning: {_UNSHARED}", err=True)
    block_tokens, dtype = block_tokens or trace.block_tokens, kv_dtype or "bf16"
    worked_out = f"The sizes assume {dtype} KV of every layer for every token, and no padding."
    if bytes_per_token:
        size = _Size(block_tokens, bytes_per_token, "The sizes are from --bytes-per-token.")
    elif layers and kv_heads and head_dim:
        token_bytes = sizing.attention_bytes(layers, kv_heads, head_dim, dtype)
        size = _Size(block_tokens, token_bytes, worked_out)
    elif model and (kv_dtype or not trace.block_bytes):
        size = _Size(block_tokens, sizing.config_bytes(model, dtype), worked_out)
    else:
        size = _traced_size(trace, has_model=model is not None)._replace(block_tokens=block_tokens)
    if size.token_bytes and not block_tokens:
        raise BadUsage("The trace does not show how many tokens a block has: give --block-tokens.")
    if capacity and not size.token_bytes:
        raise BadUsage(f"--capacity needs the model's geometry: {_GEOMETRY}.")
    capacities = capacity_blocks + _in_blocks(capacity, size.block_bytes)
    points = _simulate(trace, capacities, size.block_bytes)
    if as_json:
        print_json(_as_json(trace, points, size))
    else:
        _print(trace, points, size)
    if plot:
        ceiling = sizing.unbounded_hit_rate(trace.replay)
        plot.write_text(sizing.plot(points, ceiling), encoding="utf-8")


def _traced_size(trace: TraceInput, has_model: bool) -> _Size:
    if not trace.block_bytes or not trace.block_tokens:
        return _Size(None, None, None)
    basis = "The sizes are those of the server's own pages"
    basis += ", and not from --model." if has_model else "."
    if trace.has_windows:
        basis += " Its sliding windows or recurrent states take more room, which is not counted."
    return _Size(None, -(-trace.block_bytes // trace.block_tokens), basis)


def _in_blocks(sizes: list[int], block_bytes: int | None) -> list[int]:
    if not sizes or not block_bytes:
        return []
    if min(sizes) < block_bytes:
        smallest, block = format_size(min(sizes)), format_size(block_bytes)
        raise BadUsage(f"A capacity of {smallest} holds no block: one takes {block}.")
    return [size // block_bytes for size in sizes]


def _simulate(
    trace: TraceInput, capacities: list[int], block_bytes: int | None
) -> list[sizing.Point]:
    capacities = sorted(set(capacities)) or sizing.default_capacities(trace.replay)
    points: list[sizing.Point] = []
    with progress("Replaying") as update:
        for capacity in capacities:
            update(len(points), len(capacities))
            points.append(sizing.simulate(trace.replay, capacity, block_bytes))
    return points


def _as_json(trace: TraceInput, points: list[sizing.Point], size: _Size) -> dict[str, object]:
    return {
        **(asdict(points[0]) if len(points) == 1 else {}),
        "requests": trace.replay.requests,
        "blocks": trace.replay.blocks,
        "distinct_blocks": trace.replay.distinct_blocks,
        "unbounded_hit_rate": sizing.unbounded_hit_rate(trace.replay),
        "block_tokens": size.block_tokens,
        "bytes_per_token": size.token_bytes,
        "size_basis": size.basis,
        "results": [asdict(point) for point in points],
    }


def _print(trace: TraceInput, points: list[sizing.Point], size: _Size) -> None:
    out, replay, (block_tokens, token_bytes, basis) = console(), trace.replay, size
    ceiling = sizing.unbounded_hit_rate(replay)
    each = f" of {count(block_tokens, 'token')}" if block_tokens else ""
    each += f" at {format_size(token_bytes)} a token" if token_bytes else ""
    out.print(f"{count(replay.requests, 'request')}, {count(replay.blocks, 'block')}{each}\n")
    rows = table(*([">GiB"] if token_bytes else []), ">Blocks", ">Hit rate", ">LRU", "")
    mark = "█" if out.encoding.startswith("utf") else "#"
    for point in points:
        gib = [_gib(point.capacity_bytes)] if point.capacity_bytes else []
        rates = f"{point.hit_rate:.1%}", f"{point.lru_hit_rate:.1%}"
        bar = mark * round(_BAR_COLUMNS * point.hit_rate / (ceiling or 1))
        rows.add_row(*gib, f"{point.capacity_blocks:,}", *rates, bar)
    out.print(rows)
    everything = count(replay.distinct_blocks, "block")
    if size.block_bytes:
        everything += f" ({format_size(replay.distinct_blocks * size.block_bytes)})"
    out.print(f"\nA cache that holds all {everything} hits {ceiling:.1%}.")
    if basis:
        out.print(basis)


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / GIB:,.1f}" if size_bytes >= GIB else f"{size_bytes / GIB:.2g}"
