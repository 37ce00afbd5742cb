import os
from types import SimpleNamespace

import pytest

from tests.support.stores import FORMAT, chain, in_ram, put
from ucm.config import machine
from ucm.config.machine import Space
from ucm.store import Store, admin
from ucm.store.attachment import folder_limits, open_folders
from ucm.store.options import PageFormat, StoreError
from ucm.units import GIB, MIB


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lays out /proc/self and a cgroup mount as the kernel shows them, on a 1 TiB machine."""

    def lay_out(version, group, files, mounted="/"):
        kind, member = {1: ("cgroup x rw,memory", "4:memory"), 2: ("cgroup2 x rw", "0:")}[version]
        (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/other\n{member}:{group}\n")
        (tmp_path / "mountinfo").write_text(
            "32 2 254:0 / / rw - ext4 /dev/vda rw\n"
            f"40 36 0:36 {mounted} {tmp_path}/sys\\040fs rw shared:4 - {kind}\n"
        )
        for name, content in files.items():
            file = tmp_path / "sys fs" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")

    monkeypatch.setattr(machine, "PROC_SELF", tmp_path)
    monkeypatch.setattr(machine, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(machine, "physical_memory_bytes", lambda: 1024 * GIB)
    return lay_out


@pytest.fixture
def space(monkeypatch):
    def set_to(total_bytes, free_bytes):
        monkeypatch.setattr(machine, "space_of", lambda _folders: Space(total_bytes, free_bytes))

    return set_to


V1 = "memory.limit_in_bytes"
UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("version", "group", "files", "mounted", "limit_gib"),
    [
        (2, "/", {"memory.max": 8 * GIB}, "/", 8),
        (2, "/", {"memory.max": "max"}, "/", 1024),
        (2, "/pod/app", {"pod/memory.max": 4 * GIB, "pod/app/memory.max": "max"}, "/", 4),
        (2, "/pod/app", {"pod/app/memory.max": 8 * GIB, "pod/b/memory.max": GIB}, "/", 8),
        (2, "/app", {"app/memory.max": 8 * GIB, "app/memory.high": 6 * GIB}, "/", 6),
        (2, "/../moved", {"memory.max": 8 * GIB}, "/", 8),
        (1, "/job/step", {f"job/{V1}": 4 * GIB, f"job/step/{V1}": UNLIMITED}, "/", 4),
        (1, "/docker/id", {V1: 8 * GIB}, "/docker/id", 8),
        (1, "/a/b", {V1: UNLIMITED, "memory.stat": f"hierarchical_memory_limit {GIB}"}, "/a/b", 1),
        (1, "/", {V1: UNLIMITED}, "/", 1024),
    ],
)
def test_sizes_respect_the_cgroup(read, cgroups, space, version, group, files, mounted, limit_gib):
    cgroups(version, group, files, mounted)
    space(4096 * GIB, 0)
    assert read().host_size == limit_gib * GIB // 4
    half = read(UCM_HOST_SIZE="50%")
    assert half.host_size == limit_gib * GIB // 2
    assert half.percent_of_medium("host", half.host_size) == 50


def test_without_cgroups_the_limit_is_the_machines(cgroups):
    assert machine.memory_limit_bytes() == 1024 * GIB


def test_the_default_leaves_half_of_a_small_shared_memory(read, cgroups, space):
    space(64 * MIB, 60 * MIB)
    assert read().host_size == 32 * MIB
    space(0, 0)
    assert read().host_size == 256 * GIB


def test_a_host_tier_beyond_the_limit_is_shown_but_never_opened(
    read, cgroups, file_systems, tmp_path
):
    cgroups(2, "/", {"memory.max": 8 * GIB})
    file_systems[tmp_path / "shm"] = "tmpfs"
    settings = read(UCM_HOST_SIZE="9GiB")
    assert settings.store_options(to_inspect=True).host_size == 9 * GIB
    with pytest.raises(StoreError, match=r"9 GiB \(environment\).*8 GiB.*Lower UCM_HOST_SIZE"):
        settings.store_options()
    assert read(UCM_HOST_SIZE="7GiB").store_options().host_size == 7 * GIB


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (2, {"a/memory.max": 64 * GIB, "a/memory.current": 62 * GIB, "a/memory.stat": ""}),
        (1, {f"a/{V1}": 64 * GIB, "a/memory.usage_in_bytes": 62 * GIB, "a/memory.stat": "total_"}),
    ],
)
def test_the_default_takes_half_of_what_a_container_has_left(read, cgroups, space, version, files):
    names = [files["a/memory.stat"] + name for name in ("active_file", "inactive_file", "shmem")]
    stat = "".join(f"{name} {3 * GIB}\n" for name in names)
    cgroups(version, "/a/b", files | {"a/memory.stat": stat})
    space(4096 * GIB, 0)
    assert (read().host_size, read().host_size_awaits_engine) == (4 * GIB, True)
    assert not read(UCM_HOST_SIZE="9GiB").host_size_awaits_engine


def test_a_tier_keeps_its_size_and_pages_whatever_is_free(read, cgroups, space, tmp_path):
    def opened_with(free_mib):
        (tmp_path / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable:  {free_mib << 10} kB\n")
        return Store(read(UCM_DISK_SIZE="0").store_options(), [FORMAT])

    space(4096 * GIB, 0)
    with opened_with(32) as store:
        put(store.shelf("model", FORMAT), chain("a", 9))
    for free_mib in (17, 0, 900):
        with opened_with(free_mib) as store:
            assert store.stats()["host"].capacity_bytes == 16 * MIB
            assert in_ram(store.shelf("model", FORMAT), chain("a", 9)) == 9
    admin.clear(store.options)  # Its size is still remembered, but its memory is gone.
    with opened_with(16) as store:
        assert store.stats()["host"].capacity_bytes == 8 * MIB


def test_a_default_tier_stops_when_another_pod_takes_the_memory(read, cgroups, space, tmp_path):
    space(64 * MIB, 0)
    default, chosen = read().store_options(), read(UCM_HOST_SIZE="32MiB").store_options()
    (tmp_path / "meminfo").write_text("MemAvailable: 40000 kB\n")
    with pytest.raises(StoreError, match=r"memory ran short .* 32 MiB"):
        Store(default, [FORMAT])
    assert not list(tmp_path.rglob("pages*"))
    Store(chosen, [FORMAT]).close()


@pytest.mark.parametrize(
    ("host_gib", "free_gib", "disk_gib"),
    [(8, 800, 100), (8, 40, 20), (512, 7000, 2048), (512, 3000, 1500), (512, 900, 0), (8, 0, 0)],
)
def test_the_default_ssd_tier_is_larger_than_ram_or_off(read, space, host_gib, free_gib, disk_gib):
    space(8000 * GIB, free_gib * GIB)
    settings = read(UCM_HOST_SIZE=f"{host_gib}GiB")
    assert settings.disk_size == disk_gib * GIB
    assert ["UCM_DISK_PATH=/nvme/kv" in each for each in settings.warnings] == [True] * (
        not disk_gib
    )


def test_a_chosen_size_or_folder_holds_beneath_more_ram(read, space):
    space(1000 * GIB, 800 * GIB)
    share = read(UCM_DISK_SIZE="15%", UCM_HOST_SIZE="512GiB")
    assert (share.disk_size, share.percent_of_medium("disk", share.disk_size)) == (150 * GIB, 15)
    assert read(UCM_DISK_PATH="/nvme", UCM_HOST_SIZE="512GiB").disk_size == 400 * GIB
    space(1000 * GIB, 0)
    assert "no free space" in read(UCM_DISK_PATH="/nvme").warnings[0]


def test_an_existing_ssd_tier_opens_where_a_new_one_would_be_off(
    read, space, file_systems, tmp_path
):
    with Store(read(UCM_HOST_SIZE="8MiB", UCM_DISK_SIZE="4MiB").store_options(), [FORMAT]) as store:
        put(store.shelf("model", FORMAT), chain("a", 9))
    space(64 * MIB, 0)
    file_systems[tmp_path] = "tmpfs"
    with Store(read().store_options(), [FORMAT]) as store:
        assert store.stats()["disk"].pages == 9


def test_the_default_budget_is_one_write_of_the_file_systems(read, space):
    space(1000 * GIB, 800 * GIB)
    budgets = [
        read(UCM_DISK_WRITE_BUDGET=each).store_options().disk_write_budget
        for each in ("", "auto", "off")
    ]
    assert budgets == [1000 * GIB, 1000 * GIB, None]


@pytest.mark.parametrize(("root_blocks", "room_mib"), [(25600, 5), (99999, 20)])
def test_15_percent_of_the_root_file_system_stay_free(
    read, monkeypatch, tmp_path, root_blocks, room_mib
):
    def statvfs(place):
        return SimpleNamespace(
            f_frsize=4096, f_blocks=root_blocks if place == "/" else 25600, f_bavail=5120
        )

    monkeypatch.setattr(os, "statvfs", statvfs)
    monkeypatch.setattr(os, "fstatvfs", statvfs)
    assert read(UCM_DISK_PATH=str(tmp_path)).disk_size == room_mib * MIB // 2
    opened = open_folders([tmp_path], create=True)
    assert (room_mib - 2) * MIB < folder_limits(opened, MIB + 1)[0] <= room_mib * MIB
    assert 18 * MIB < folder_limits(opened, MIB)[0] <= 20 * MIB  # 1% is too little to matter


def test_backups_are_told_to_leave_the_ssd_tier_out(read, tmp_path):
    Store(read(UCM_HOST_SIZE="8MiB", UCM_DISK_SIZE="4MiB").store_options(), [FORMAT]).close()
    (tag,) = tmp_path.glob("home/.cache/ucm/ucm-*/CACHEDIR.TAG")
    assert tag.read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55")


def test_folders_on_one_file_system_count_it_once(read, tmp_path):
    found = os.statvfs(tmp_path)
    settings = read(UCM_DISK_PATH=f"{tmp_path}/a:{tmp_path}/b/c", UCM_DISK_SIZE="50%")
    assert settings.disk_size == found.f_blocks * found.f_frsize // 2
    assert list(tmp_path.iterdir()) == []


def test_default_sizes_do_not_shrink_on_restart(read, space):
    space(64 * MIB, 128 * MIB)
    first = read()
    Store(first.store_options(), [PageFormat("kv", 1000)]).close()
    space(48 * MIB, 64 * MIB)
    second = read()
    assert (first.host_size, first.disk_size) == (32 * MIB, 64 * MIB)
    assert (second.host_size, second.disk_size) == (32 * MIB, 64 * MIB)
    assert "remembered" in second.sources["disk_size"]
    assert read(UCM_DISK_SIZE="48MiB").disk_size == 48 * MIB
    space(128 * MIB, 256 * MIB)
    assert (read().host_size, read().disk_size) == (64 * MIB, 128 * MIB)


def test_a_remembered_size_beyond_the_limit_is_not_the_default(read, cgroups):
    Store(
        read(UCM_HOST_SIZE="16MiB", UCM_DISK_SIZE="0").store_options(), [PageFormat("kv", 1)]
    ).close()
    cgroups(2, "/", {"memory.max": 12 * MIB})
    assert read().host_size == 3 * MIB


def test_the_default_folder_is_in_the_users_cache(read, space, tmp_path):
    space(GIB, GIB * 2)
    assert read().disk_path == (tmp_path / "home/.cache/ucm",)
    assert read(XDG_CACHE_HOME="relative").disk_path == (tmp_path / "home/.cache/ucm",)
    assert read(XDG_CACHE_HOME=str(tmp_path)).disk_path == (tmp_path / "ucm",)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("overlay", "container's own layer"),
        ("tmpfs", "in memory"),
        ("nfs4", "network mount"),
        (None, "unwritable"),
    ],
)
def test_an_unfit_default_folder_turns_the_tier_off(read, file_systems, tmp_path, kind, cause):
    if kind:
        file_systems[tmp_path / "home"] = kind
    else:
        (tmp_path / "home").write_text("")
    settings = read(UCM_DISK_SIZE="1GiB")
    assert (settings.disk_size, settings.store_options().disk_paths) == (0, ())
    (warning,) = settings.warnings
    assert cause in warning
    assert "UCM_DISK_PATH" in warning
    assert read(UCM_DISK_SIZE="0").warnings == ()


def test_a_chosen_folder_may_be_in_a_container_layer(read, space, file_systems, tmp_path):
    space(1000 * GIB, 800 * GIB)
    file_systems[tmp_path] = "overlay"
    assert read(UCM_DISK_PATH=str(tmp_path)).store_options().disk_paths == (tmp_path,)


def test_a_chosen_network_folder_is_refused(read, refusal, file_systems, tmp_path):
    file_systems[tmp_path / "shared"] = "lustre"
    paths = f"{tmp_path}/local:{tmp_path}/shared/kv"
    message = refusal(UCM_DISK_PATH=paths)
    assert "UCM_DISK_PATH (environment)" in message
    assert message.endswith(f"UCM_REMOTE_URL=file://{tmp_path}/shared/kv")
    assert read(UCM_DISK_PATH=paths, UCM_DISK_SIZE="0").store_options().disk_paths == ()
