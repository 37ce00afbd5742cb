"""The remote tier against Mooncake's own client: staging speed, and what a miss costs."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.measure import (
    BUILD,
    HEADS,
    PART_BYTES,
    Row,
    fastest,
    folders,
    interleave,
    new_keys,
    row,
)
from benchmarks.pages import fill, stage_s
from tests.support.remotes import Mooncake, have_mooncake, loopback_library
from ucm.store import PageFormat, Shelf, Store, StoreOptions
from ucm.store.remote.mooncake_backend import KEY_PREFIX

# Objects in a call, and threads.
RAW_SETTINGS = [(4096, 1), (16, 1), (16, 2)]
LINK_DELAY_S = 0.005
PROMPT_TOKENS = 200


@contextlib.contextmanager
def helper(*arguments: object) -> Iterator[subprocess.Popen[str]]:
    argv = [sys.executable, "-m", "benchmarks.remote_raw", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, text=True, cwd=BUILD.parent, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def ask(client: subprocess.Popen[str], *command: object) -> float:
    print(json.dumps(command), file=client.stdin, flush=True)
    return float(next(line for line in client.stdout if line.startswith("seconds")).split()[1])


def upload(shelf: Shelf, keys: list[str]) -> None:
    with shelf.reserve(keys) as reservation:
        assert (reservation.offsets >= 0).all()
        fill(shelf, reservation.offsets)
        reservation.commit()
    assert shelf.store.flush(600)


def staging(tp: int, size_bytes: int, runs: int) -> Row:
    """One rank reads `size_bytes`; the raw client reads the same objects, at its best setting."""
    fmt = PageFormat("kv", PART_BYTES, HEADS // tp)
    keys = new_keys(size_bytes // (fmt.parts * PART_BYTES))
    with (
        Mooncake(2 * size_bytes) as cluster,
        folders() as (ram, _),
        Store(StoreOptions(ram, 2 * size_bytes, remote_url=cluster.url), [fmt]) as store,
        helper("client", cluster.address) as client,
    ):
        store.prefault()
        shelf = store.shelf("bench", fmt)
        upload(shelf, keys)
        read = partial(
            ask, client, "read", [KEY_PREFIX + name for name in shelf.object_names(keys)]
        )
        raw = {
            f"batch_get_into, {threads} x {min(batch, len(keys) * fmt.parts)} objects": partial(
                read, fmt.stored_bytes, batch, threads
            )
            for batch, threads in RAW_SETTINGS
        }
        seconds = interleave({"ucm": partial(stage_s, "remote", shelf, keys)} | raw, runs)
    best = fastest({name: seconds[name] for name in raw})
    ours, reference = ([size_bytes / s / 1e9 for s in seconds[name]] for name in ("ucm", best))
    return row(f"Mooncake to RAM, TP {tp}", "GB/s", ours, best, reference, 0.85)


def misses(runs: int) -> Iterator[Row]:
    """Real servers with and without the tier, the master near and behind a slow link."""
    from tests.support import models
    from tests.support.server import Server, start_all

    # Preloaded into the agents only, so that the servers can be forked from the usual zygote.
    plugin = f"import os\ndef register(): os.environ['LD_PRELOAD'] = {loopback_library()!r}"

    def first_token_ms(server: Server) -> float:
        ids = models.prompt(PROMPT_TOKENS)
        time.sleep(0.06)  # the uploads of the last request compete for the same cores
        started_s = time.perf_counter()
        reply = server.generate(ids, 1)
        elapsed_s = time.perf_counter() - started_s
        assert reply.cached_tokens == 0
        return elapsed_s * 1e3

    def round_trip_ms(client: subprocess.Popen[str]) -> float:
        time.sleep(0.01)
        return ask(client, "round_trip") * 1e3

    with Mooncake(512 << 20) as cluster, contextlib.ExitStack() as stack:
        relay = stack.enter_context(helper("relay", cluster.port, LINK_DELAY_S))
        masters = {
            "on loopback": cluster.address,
            f"{LINK_DELAY_S * 1e3:g} ms away": f"127.0.0.1:{int(relay.stdout.readline())}",
        }
        urls = {"off": None} | {name: f"mooncake://{master}" for name, master in masters.items()}
        servers = {
            name: Server(env={"UCM_REMOTE_URL": url, "LD_PRELOAD": None}, plugins=[plugin])
            for name, url in urls.items()
        }
        for server in servers.values():
            stack.callback(server.close)
        start_all(*servers.values())
        actions = {name: partial(first_token_ms, server) for name, server in servers.items()}
        for name, master in masters.items():
            client = stack.enter_context(helper("client", master))
            actions[f"{name} trip"] = partial(round_trip_ms, client)
        ms = interleave(actions, runs)
        assert not any(" is off: " in server.log.text for server in servers.values())
    for name in masters:
        trip_ms = statistics.median(ms[f"{name} trip"])
        yield row(
            f"First token on a miss, Mooncake {name}",
            "ms",
            ms[name],
            f"no remote tier plus one round trip of {trip_ms:.2f} ms",
            [each + trip_ms for each in ms["off"]],
            1.0,
            at_most=True,
        )


def run(quick: bool) -> list[Row]:
    if not have_mooncake():
        return []
    size_bytes, runs, requests = (256 << 20, 5, 40) if quick else (512 << 20, 11, 200)
    return [*(staging(tp, size_bytes, runs) for tp in (1, 8)), *misses(requests)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    for result in run(parser.parse_args().quick):
        ours, reference = (statistics.median(result[key]) for key in ("ours", "reference"))
        print(
            f"{result['measure']:<46}{ours:7.2f} {result['unit']:<5}{result['ratio']:5.2f} times "
            f"{result['reference_name']} ({reference:.2f})"
        )
