"""Reads from each remote server into RAM, against its fastest plain client and against LMCache.

ucm reads and verifies 256 MiB from Mooncake 0.3.13, Redis 7.0 and MinIO over TCP on loopback, and
the server shares the same cores. One rank reads its own heads, except from MinIO at TP 8, where
eight ranks share the pages. The plain clients read the same objects, or from MinIO one for each
page, and LMCache 0.5.6 as many bytes in its own chunks of 256 tokens. Neither verifies anything.
Sealed pages are held against the plain client's time plus that of decrypting as many bytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from benchmarks.peers import lmcache_remote, plain_clients
from benchmarks.support.measure import PART_BYTES, fastest, interleave, rates, timed
from benchmarks.support.remotes import Elsewhere, Host, servers
from benchmarks.support.results import Row, row
from tests.support.remotes.base import Remote


def cipher_s(size_bytes: int) -> float:
    """Between buffers that stay in the CPU's cache, which is the least that it can take."""
    cipher, nonce, plain = AESGCM(bytes(32)), bytes(12), bytearray(PART_BYTES)
    sealed, parts = cipher.encrypt(nonce, plain, None), range(size_bytes // PART_BYTES)
    return timed(lambda: [cipher.decrypt_into(nonce, sealed, None, plain) for _ in parts])


def compare(
    name: str, server: Remote, peers: Elsewhere, tp: int, size_bytes: int, runs: int
) -> Iterator[Row]:
    client = peers.make(plain_clients.CLIENTS[name], server.url, size_bytes)
    with (
        Host(server.url, tp, size_bytes, secret="none") as plain,
        Host(server.url, tp, size_bytes) as sealed,
    ):
        objects = plain.objects(server)
        ways = {way: partial(client, "read_s", way, *objects) for way in client("ways")}
        best = fastest(interleave(ways, 1))
        actions = {"plain": plain.stage_s, "sealed": sealed.stage_s, best: ways[best]}
        actions["cipher"] = partial(cipher_s, size_bytes)
        if lmcache_remote.PACKAGES.is_dir():
            lmcache = peers.make(lmcache_remote.LmcacheRemote, name, server.url, tp, size_bytes)
            actions["LMCache's connector"] = partial(lmcache, "read_s")
        if tp == 1:
            actions |= {way: ways[way] for way in ("obstore", "the AWS CRT") if way in ways}
        seconds = interleave(actions, runs)
    ours, ours_sealed = (rates(size_bytes, seconds.pop(each)) for each in ("plain", "sealed"))
    limit = rates(
        size_bytes, list(map(sum, zip(seconds[best], seconds.pop("cipher"), strict=True)))
    )
    measure = f"{name} to RAM, TP {tp}"
    for peer, taken in seconds.items():
        target = 1 if peer.startswith("LMCache") else 0.9
        yield row(f"{measure}, plain", "GB/s", ours, peer, rates(size_bytes, taken), target)
    yield row(f"{measure}, sealed", "GB/s", ours_sealed, f"{best}, plus the cipher", limit, 0.9)


def run(long: bool) -> Iterator[Row]:
    size_bytes, runs = (512 << 20, 15) if long else (256 << 20, 5)
    with servers(6 * size_bytes) as started, Elsewhere() as peers:
        for name, server in started.items():
            for tp in (1, 8):
                yield from compare(name, server, peers, tp, size_bytes, runs)
