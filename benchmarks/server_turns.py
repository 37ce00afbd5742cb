"""Conversations that outgrow the device pool, with and without ucm.

Each turn adds 128 tokens, and two requests are open at a time. The workload runs once on each
server, so its ratios have no interval.
"""

from __future__ import annotations

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from benchmarks.support.results import Row, row
from benchmarks.support.servers import Timed, generate, servers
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

    def mean_first_token_ms(self) -> float:
        return 1000 * statistics.mean(result.first_token_s for result in self.results)


def run(long: bool) -> list[Row]:
    users, turns, pool_tokens = (5, 5, 1536) if long else (4, 4, 1024)
    assert users * turns * MESSAGE_TOKENS > pool_tokens
    with servers(pool_tokens, "variable", "absent") as started:
        ours, plain = (Conversations(server, [[] for _ in range(users)]) for server in started)
        for turn in range(turns):
            messages = [models.prompt(MESSAGE_TOKENS) for _ in range(users)]
            for each in (ours, plain) if turn % 2 else (plain, ours):
                each.take_turn(messages)
    assert any(result.reply.external_tokens for result in ours.results), "the pool held everything"
    name = "SGLang without ucm"
    rates = [ours.requests_per_minute()], name, [plain.requests_per_minute()]
    times = [ours.mean_first_token_ms()], name, [plain.mean_first_token_ms()]
    size = f"{users} conversations of {turns} turns"
    return [
        row(f"Throughput, {size}", "requests/min", *rates),
        row(f"Mean first token, {size}", "ms", *times, at_most=True),
    ]
