"""The documented layout is the real one. tests/release opens what each release stored."""

import hashlib
import json
import struct
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import xxhash

from tests.support import faults
from tests.support.stores import chain, content, put
from ucm.store import Label, PageFormat, folders
from ucm.store.labels import tenant_of

SAMPLES = Path(__file__).with_name("released")
FORMAT = PageFormat("kv", 300, parts=2, first_part=4)
KEYS = chain("released", 3)


def same_boot():
    return mock.patch("pathlib.Path.read_bytes", return_value=b"one boot")


def unpack(sample, host, disk):
    """Without `host`, the RAM tier is left out, as after a reboot."""
    with tarfile.open(SAMPLES / f"{sample}.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            tier, _, name = member.name.partition("/")
            if base := host if tier == "host" else disk:
                path = folders.private_root(base) / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())


def test_the_documented_layout_reads_a_slab(open_store, disk):
    with open_store([FORMAT]) as store:
        shelf = store.shelf("model", FORMAT)
        put(shelf, KEYS, label=Label(tenant_of("salt"), keep_s=60, asked_at=4e9))
    tenant = hashlib.blake2b(b"salt", digest_size=6, person=b"ucm tenant").digest()
    label = struct.pack("<QII", int.from_bytes(tenant, "big"), 4_000_000_060, 0)
    salt = xxhash.xxh3_128_intdigest(json.dumps([1, "model", "kv", 300]).encode())
    keys = [(xxhash.xxh3_128_intdigest(key.encode()) ^ salt).to_bytes(16, "little") for key in KEYS]
    for slot, (path, offset, _) in enumerate(list(faults.slots(disk))[:3]):
        record = faults.read(path.with_suffix(".records"), 64 * slot, 64)
        key, parent, _, tag, first, uses, version, _, check = struct.unpack(
            "<16s16sQIHBBQQ", record
        )
        assert (key, parent) == (keys[slot], keys[slot - 1] if slot else bytes(16))
        assert (tag, first, uses, version) == (xxhash.xxh32_intdigest(b"model"), 4, 0, 1)
        assert check == xxhash.xxh3_64_intdigest(record[:56], int(path.name[:16], 16) + slot)
        check = xxhash.xxh3_64_intdigest(label, int.from_bytes(key[:8], "little"))
        stored = faults.read(path.with_suffix(".labels"), 24 * slot, 24)
        assert stored == label + struct.pack("<Q", check)
        for part in (4, 5):
            payload = content(shelf, KEYS[slot], part)
            trailer = key + struct.pack("<I", part) + b"UCM\x01"
            check = xxhash.xxh3_64_intdigest(trailer, xxhash.xxh3_64_intdigest(payload))
            expected = (payload + trailer + struct.pack("<Q", check)).ljust(4096, b"\0")
            assert faults.read(path, offset + (part - 4) * 4096, 4096) == expected


def test_the_example_runs_without_torch_or_sglang():
    example = Path(__file__).parents[2] / "examples" / "store_api.py"
    program = (
        f"import runpy, sys; runpy.run_path({str(example)!r}); "
        "assert not {'torch', 'sglang'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "TierCounts(host=0, disk=3, remote=0) equal: True\n"
