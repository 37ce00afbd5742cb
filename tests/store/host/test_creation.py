"""Creating the host tier: its memory, its NUMA nodes and the alignment of its chunks."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stores import FORMAT, MIB, chain, in_ram, options, put
from ucm.store import PageFormat, _core, geometry
from ucm.store import host as host_files
from ucm.store.host import prepare_host

GIB = 1 << 30


def chunk_bytes(planned):
    return _core.SCRATCH_BYTES + planned.slabs_per_chunk * planned.slab_bytes


@settings(derandomize=True, deadline=None)
@given(st.integers(3 * GIB, 2048 * GIB), st.integers(1, 4 * MIB), st.integers(1, 8))
def test_chunks_start_on_huge_pages_at_little_cost(host_size, part_bytes, parts):
    planned = geometry.plan_host(host_size, [PageFormat("kv", part_bytes, parts)])
    assert chunk_bytes(planned) % (2 * MIB) == 0 and planned.slab_bytes % 4096 == 0
    used = planned.pages_bytes + planned.index_bytes + geometry.disk_index_budget(host_size)
    assert 0.995 * host_size < used <= host_size


@pytest.mark.parametrize("host_mib", range(8, 14))
def test_no_two_chunks_share_a_system_page_of_64_kib(monkeypatch, host_mib):
    monkeypatch.setattr("mmap.PAGESIZE", 64 << 10)
    monkeypatch.setattr(geometry, "_CHUNK_BYTES", 2 * MIB)
    assert chunk_bytes(geometry.plan_host(host_mib * MIB, [FORMAT])) % (64 << 10) == 0


def test_a_tier_with_unaligned_chunks_keeps_its_pages(open_store, monkeypatch):
    monkeypatch.setattr(geometry, "_CHUNK_BYTES", 2 * MIB)
    keys = chain("a", 150)
    with monkeypatch.context() as as_released:
        as_released.setattr(geometry, "_slabs_per_chunk", lambda *_: 3)
        as_released.setattr(geometry, "_aligning_chunks", lambda slab_bytes, _: slab_bytes)
        with open_store(disks=()) as store:
            assert put(store.shelf("model", FORMAT), keys)
    assert in_ram(open_store(disks=()).shelf("model", FORMAT), keys) == len(keys)


def test_lists_of_nodes_are_read(monkeypatch, tmp_path):
    monkeypatch.setattr(host_files, "_NODES_WITH_CPUS", tmp_path / "has_cpu")
    assert host_files._nodes_with_cpus() == []
    (tmp_path / "has_cpu").write_text("0-2,5\n")
    assert host_files._nodes_with_cpus() == [0, 1, 2, 5]


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="needs NUMA support")
@pytest.mark.parametrize("has_cpus", [True, False])
def test_only_nodes_with_cpus_are_interleaved(open_store, monkeypatch, has_cpus):
    real = host_files._nodes_with_cpus() if has_cpus else []
    monkeypatch.setattr(host_files, "_nodes_with_cpus", lambda: [*real, 1000])
    address = f"{open_store(disks=()).address:x} "
    (line,) = (x for x in Path("/proc/self/numa_maps").read_text().splitlines() if address in x)
    assert ("interleave" in line) == has_cpus


def test_a_slow_creation_reports_its_progress(open_store, monkeypatch, capsys):
    monkeypatch.setattr(host_files, "_STEP_BYTES", 3 * MIB)
    monkeypatch.setattr("ucm.logger.logger.PROGRESS_INTERVAL_S", 0)
    store = open_store(disks=())
    assert capsys.readouterr().out.count("Creating the RAM tier") == -(-store.size // (3 * MIB))
    assert store.pages_path.stat().st_blocks * 512 >= store.size


@pytest.mark.parametrize("fmt", [FORMAT, PageFormat("kv", 100), PageFormat("kv", 200_000)])
def test_a_prepared_tier_keeps_its_memory_and_gets_the_real_layout(open_store, host, fmt):
    size = 16 * MIB
    prepare_host(options(host, host_size=size))
    (pages,) = host.glob("*/*/pages")
    with pages.open("r+b") as file:
        assert os.fstat(file.fileno()).st_blocks * 512 > size // 2
        file.write(b"the same memory")
    store = open_store([fmt], disks=(), host_size=size)
    assert store.memory[:15] == b"the same memory"
    assert store.size == geometry.plan_host(size, [fmt]).pages_bytes == pages.stat().st_size
    assert pages.stat().st_blocks * 512 >= store.size
    assert put(store.shelf("model", fmt), chain("a", 3))


def test_preparing_leaves_a_tier_that_exists_alone(open_store, host):
    keys = chain("a", 3)
    with open_store(disks=()) as store:
        put(store.shelf("model", FORMAT), keys)
    prepare_host(options(host, host_size=16 * MIB))
    assert in_ram(open_store(disks=()).shelf("model", FORMAT), keys) == 3
