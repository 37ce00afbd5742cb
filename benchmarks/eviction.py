"""The store's eviction policy on the public traces in the folder that BENCHMARK_TRACE names.

Each replay starts from an empty cache, in blocks of 512 tokens, and does not depend on the machine.
The LRU also evicts prefixes from their end. The policy was developed on both traces and on the
workloads of eviction_workloads.py, so expect a smaller gain on other traffic. On the first 1,500
requests of the agents' trace, the worst of nine sizes lost 0.6 points to LRU.

agent_trace.jsonl.xz has 17,938 requests of coding agents, from traces 401 to 739 of
callanjfox/kv-cache-tester. Each conversation starts at a random time within four hours, shares no
block with another, and is without its sub-agents.

conversation_trace.jsonl has 12,031 requests from an hour of chat. It is in FAST25-release/traces/
of kvcache-ai/Mooncake (Qin et al., FAST 2025).
"""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks.support.results import Row, row
from ucm.analysis import sizing
from ucm.analysis.trace import read_trace

# For each kind of traffic, the name of its file and the sizes to try, in blocks.
TRACES = {
    "Agents": ("*agent_trace.jsonl*", (1_000, 2_000, 4_000, 8_000)),
    "Chat": ("*conversation_trace.jsonl*", (2_000, 6_000, 20_000, 40_000)),
}


def run(long: bool) -> list[Row]:
    """A replay is deterministic and short, so there is one sample and `long` changes nothing."""
    if not (folder := os.environ.get("BENCHMARK_TRACE")):
        return []
    rows = []
    for traffic, (pattern, capacities) in TRACES.items():
        for path in sorted(Path(folder).glob(pattern))[:1]:
            trace = read_trace(str(path)).replay
            for blocks in capacities:
                point = sizing.simulate(trace, blocks, None)
                ours, lru = [100 * point.hit_rate], [100 * point.lru_hit_rate]
                rows.append(row(f"{traffic}: hit rate at {blocks:,} blocks", "%", ours, "LRU", lru))
    return rows
