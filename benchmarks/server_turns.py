"""Conversations that outgrow the device pool, with and without ucm."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from benchmarks.measure import Row, row
from benchmarks.server_setup import Timed, generate, servers
from tests.support import models
from tests.support.server import Server

MESSAGE_TOKENS, ANSWER_TOKENS = 128, 4
CLIENTS = 2


@dataclass
class Conversations:
    server: Server
    histories: list[list[int]]
    results: list[Timed] = field(default_factory=list)
    elapsed_s: float = 0.0

    def take_turn(self, messages: list[list[int]]) -> None:
        """Each user sends its history and a new message; `CLIENTS` requests are open at a time."""
        started_s = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            self.results += clients.map(self._ask, self.histories, messages)
        self.elapsed_s += time.perf_counter() - started_s

    def _ask(self, history: list[int], message: list[int]) -> Timed:
        history += message
        result = generate(self.server, history, ANSWER_TOKENS)
        history += result.reply.output_ids
        return result

    def requests_per_minute(self) -> float:
        return 60 * len(self.results) / self.elapsed_s

    def first_token_ms(self, percentile: int) -> float:
        return 1000 * float(np.percentile([r.first_token_s for r in self.results], percentile))


def rows(quick: bool) -> list[Row]:
    users, turns, pool_tokens = (4, 2, 640) if quick else (5, 5, 1536)
    assert users * turns * MESSAGE_TOKENS > pool_tokens
    with servers(pool_tokens, "variable", "absent") as started:
        ours, plain = (Conversations(server, [[] for _ in range(users)]) for server in started)
        for turn in range(turns):
            messages = [models.prompt(MESSAGE_TOKENS) for _ in range(users)]
            for each in (ours, plain) if turn % 2 else (plain, ours):
                each.take_turn(messages)
    assert any(result.reply.external_tokens for result in ours.results), "the pool held everything"
    rates = [ours.requests_per_minute()], "no plugin", [plain.requests_per_minute()]
    results = [row("Multi-turn throughput", "requests/min", *rates)]
    for percentile in (50, 99):
        times = [ours.first_token_ms(percentile)], "no plugin", [plain.first_token_ms(percentile)]
        results.append(row(f"Multi-turn first token, p{percentile}", "ms", *times, at_most=True))
    return results
