"""A real SGLang server with a small real model: hits, misses and a multi-turn workload."""

from __future__ import annotations

from benchmarks import server_hits, server_misses, server_turns
from benchmarks.measure import Row


def run(quick: bool) -> list[Row]:
    return [*server_hits.rows(quick), *server_misses.rows(quick), *server_turns.rows(quick)]
