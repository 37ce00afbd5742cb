"""What a cache costs the scheduler, and how many requests it serves, if the model takes no time.

A CPU's forward pass hides all that a cache costs. Here the servers are real, but a Llama's four
layers compute nothing. A token has 1 KiB of KV and a page 64 tokens. The device holds 160k tokens,
and each cache gets 1 GiB of RAM and the same disk. Logs are at INFO. Two servers are up at a time,
and take turns at the same requests.

A short prompt has 1,024 tokens and gets 32, with 64 requests open. A long one has 32,768 and gets
6, with 4 open. CPU time is that of the first scheduler's main thread, which under vLLM runs the
worker too. Other threads, the front end and the client share the cores, and so count in the rates.

Against no plugin, ucm has its default settings. Against the engine's own offloading it has a
timeout for reads, since without a model no load would pay. That peer is HiCache with its fast file
store, which waits for whole reads, or vLLM's OffloadingConnector with its file tier. Both get
stand-ins for their CUDA copies, from benchmarks/peers, and neither computes checksums. A hit from
RAM follows 255 other prompts, which have pushed it off the device. SSD reads are cold.

`--only` takes words of a row, as in `--only "vLLM SSD"` or `--only "TP 2 plugin"`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.support import hollow
from benchmarks.support.hollow import PATIENT_UCM, PEER, PLAIN, UCM, Hollow, Load, Pace, new_prompts
from benchmarks.support.measure import is_wanted
from benchmarks.support.results import Row, row

REQUESTS, SHORT_TOKENS, LONG_TOKENS = 256, 1024, 32768
# The engine, its TP size, and the most CPU time that ucm may take for a short new prompt.
SERVERS = {
    "SGLang TP 1": (hollow.HollowSglang, 1, 1.10),
    "SGLang TP 2": (hollow.HollowSglang, 2, 1.15),
    "vLLM TP 1": (hollow.HollowVllm, 1, 1.10),
}


def short(prompts: Sequence[list[int]]) -> Load:
    return Load(prompts, 32, hollow.MOST_RUNNING)


class Workload(NamedTuple):
    name: str
    make: Callable[[], Load]
    hits: bool = False  # If so, every run repeats one load.
    is_cold: bool = False


NEW = Workload("short new prompts", lambda: short(new_prompts(REQUESTS, SHORT_TOKENS)))
LONG = Workload("long new prompts", lambda: Load(new_prompts(16, LONG_TOKENS), 6, 4))
DEVICE = Workload("device hits", lambda: short(new_prompts(1, SHORT_TOKENS) * REQUESTS), True)
# With a few tokens after the last page, every cache restores the same pages.
RAM = Workload("RAM hits", lambda: short(new_prompts(REQUESTS, SHORT_TOKENS + 8)), hits=True)
SSD = Workload("SSD hits", RAM.make, hits=True, is_cold=True)


def take_turns(both: Sequence[Hollow], workload: Workload, runs: int) -> list[list[Pace]]:
    """Each server's pace in each run. A first run warms them up, and stores what is to hit."""
    paces: dict[Hollow, list[Pace]] = {each: [] for each in both}
    load = workload.make()
    for run in range(runs + 1):
        load = load if workload.hits else workload.make()
        for each in both[:: -1 if run % 2 else 1]:
            if workload.is_cold and run:
                each.keep_only_the_ssd()
            pace = each.serve(load)
            if run:
                # An engine computes a prompt's last page itself, and ucm rechecks some hits.
                assert pace.hit_share > 0.85 if workload.hits else not pace.hit_share, (each, pace)
                paces[each].append(pace)
    return list(paces.values())


def compare(server: str, rival: str, runs: int) -> Iterator[Row]:
    engine, tp, most_for_new = SERVERS[server]
    is_peer = rival == PEER
    name, ours = (engine.peer_name, PATIENT_UCM) if is_peer else (PLAIN, UCM)
    # For each workload, the targets for CPU time and for requests a second.
    targets = {NEW: (most_for_new, None), DEVICE: (1.05, None), LONG: (None, None)}
    if is_peer:
        targets = {RAM: (None, 1), SSD: (None, 1), NEW: (None, None)}
    wanted = [each for each in targets if is_wanted(f"{server} {each.name} {name}")]
    if not wanted:
        return
    with hollow.pair(engine, tp, ours, rival) as both:
        for workload in wanted:
            paces = take_turns(both, workload, runs)
            cpu, rate = ([[pace[n] for pace in each] for each in paces] for n in (0, 1))
            (most, least), what = targets[workload], f"{server}, {workload.name}"
            yield row(f"{what}: scheduler CPU", "ms", cpu[0], name, cpu[1], most, at_most=True)
            yield row(f"{what}: throughput", "requests/s", rate[0], name, rate[1], least)


def run(long: bool) -> Iterator[Row]:
    for server in SERVERS:
        for rival in (PLAIN, PEER):
            yield from compare(server, rival, 11 if long else 5)
