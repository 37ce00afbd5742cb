"""`ucm simulate`: hit rate against cache size for a request trace."""

from __future__ import annotations

import re
from dataclasses import asdict
from pathlib import Path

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
@click.argument("path", metavar="TRACE", type=click.Path(exists=True, allow_dash=True))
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
    help="Cache sizes such as 64GiB,1TiB. They need --model, or another way to size a token.",
)
@click.option(
    "--model",
    type=click.Path(path_type=Path),
    help="A config.json, or its folder. Window layers count in full; recurrent ones are refused.",
)
@click.option("--layers", type=_POSITIVE, metavar="N", help="Attention layers.")
@click.option("--kv-heads", type=_POSITIVE, metavar="N", help="KV heads, over all ranks.")
@click.option("--head-dim", type=_POSITIVE, metavar="N", help="The dimension of a head.")
@click.option(
    "--kv-dtype",
    type=click.Choice(list(sizing.DTYPE_BYTES), case_sensitive=False),
    default="bf16",
    show_default=True,
    help="Type of the KV cache.",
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
    path: str,
    capacity_blocks: list[int],
    capacity: list[int],
    model: Path | None,
    layers: int | None,
    kv_heads: int | None,
    head_dim: int | None,
    kv_dtype: str,
    bytes_per_token: int | None,
    block_tokens: int | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay a request trace through the store's eviction code, to size the tiers.

    TRACE is the folder that a server's UCM_TRACE_PATH names, or a file with one request a line, as
    in {"hash_ids": [0, 1, 2]}, with one id for each block of the prompt. A file may be compressed,
    and - is standard input. A folder's files are merged by time, as if one cache had served them.

    The replay ignores concurrent requests, kept pages, expiry and the padding of pages, and treats
    every model as plain attention. It knows of generated tokens only from a server's own trace.
    Under vLLM, such a trace tells prompts apart by their first image only.

    \b
    ucm simulate /var/log/ucm-trace --model ./Qwen3-32B
    ucm simulate trace.jsonl --capacity-blocks 2000,6000,20000
    ucm simulate trace.jsonl --model ./Qwen3-32B --capacity 256GiB,1TiB --plot sizes.svg
    """
    if plot and plot.suffix.lower() != ".svg":
        raise BadUsage(f"The plot is SVG: name it {plot.stem}.svg.")
    files = files_of(path)
    refuse_to_overwrite(plot, files)
    token_bytes = _token_bytes(model, (layers, kv_heads, head_dim), kv_dtype, bytes_per_token)
    if capacity and not token_bytes:
        raise BadUsage(f"--capacity needs the model's geometry: {_GEOMETRY}.")
    with read_progress(files) as on_read:
        trace = read_trace(path, on_read)
    if not trace.is_in_time_order:
        click.echo("Warning: timestamps go backwards. Requests run in file order.", err=True)
    block_tokens = block_tokens or trace.block_tokens
    if token_bytes and not block_tokens:
        raise BadUsage("The trace does not show how many tokens a block has: give --block-tokens.")
    block_bytes = token_bytes * block_tokens if token_bytes and block_tokens else None
    points = _simulate(trace, capacity_blocks + _in_blocks(capacity, block_bytes), block_bytes)
    ceiling = sizing.unbounded_hit_rate(trace.replay)
    if as_json:
        print_json(_as_json(trace, points, block_tokens, token_bytes))
    else:
        _print(trace, points, block_tokens, token_bytes)
    if plot:
        plot.write_text(sizing.plot(points, ceiling), encoding="utf-8")


def _token_bytes(
    model: Path | None, shape: tuple[int | None, ...], dtype: str, given: int | None
) -> int | None:
    if sum(map(bool, (model, any(shape), given))) > 1:
        raise BadUsage(f"Give the geometry in one way only: {_GEOMETRY}.")
    if model:
        return sizing.config_bytes(model, dtype)
    layers, kv_heads, head_dim = shape
    if layers and kv_heads and head_dim:
        return sizing.attention_bytes(layers, kv_heads, head_dim, dtype)
    if any(shape):
        raise BadUsage("--layers, --kv-heads and --head-dim go together: give all three.")
    return given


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


def _as_json(
    trace: TraceInput, points: list[sizing.Point], block_tokens: int | None, token_bytes: int | None
) -> dict[str, object]:
    return {
        **(asdict(points[0]) if len(points) == 1 else {}),
        "requests": trace.replay.requests,
        "blocks": trace.replay.blocks,
        "distinct_blocks": trace.replay.distinct_blocks,
        "unbounded_hit_rate": sizing.unbounded_hit_rate(trace.replay),
        "block_tokens": block_tokens,
        "bytes_per_token": token_bytes,
        "results": [asdict(point) for point in points],
    }


def _print(
    trace: TraceInput, points: list[sizing.Point], block_tokens: int | None, token_bytes: int | None
) -> None:
    out, replay = console(), trace.replay
    ceiling = sizing.unbounded_hit_rate(replay)
    each = f" of {count(block_tokens, 'token')}" if block_tokens else ""
    each += f" at {format_size(token_bytes)} a token" if token_bytes else ""
    out.print(f"{count(replay.requests, 'request')}, {count(replay.blocks, 'block')}{each}\n")
    rows = table(*([">GiB"] if token_bytes else []), ">Blocks", ">Hit rate", ">LRU", "")
    mark = "█" if out.encoding.startswith("utf") else "#"
    for point in points:
        size = [_gib(point.capacity_bytes)] if point.capacity_bytes else []
        rates = f"{point.hit_rate:.1%}", f"{point.lru_hit_rate:.1%}"
        bar = mark * round(_BAR_COLUMNS * point.hit_rate / (ceiling or 1))
        rows.add_row(*size, f"{point.capacity_blocks:,}", *rates, bar)
    out.print(rows)
    everything = count(replay.distinct_blocks, "block")
    if token_bytes and block_tokens:
        everything += f" ({format_size(replay.distinct_blocks * block_tokens * token_bytes)})"
    out.print(f"\nA cache that holds all {everything} hits {ceiling:.1%}.")


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / GIB:,.1f}" if size_bytes >= GIB else f"{size_bytes / GIB:.2g}"
