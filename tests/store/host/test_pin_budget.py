"""The waiting requests of all processes on a host pin at most half of the RAM tier."""

import os
import signal

import pytest

from tests.support.stores import MIB, eventually


@pytest.fixture
def open_budget(open_store):
    def open_one(group=0):
        budget = open_store(disks=()).pin_budget
        budget.group = group
        return budget

    return open_one


def test_servers_share_one_half(open_budget):
    budgets = [open_budget() for _ in range(3)]
    assert 3 * MIB <= budgets[0].limit_bytes <= 4 * MIB
    charges = [budget.charge(MIB * 3 // 2) for budget in budgets]
    assert charges[0] and charges[1] and charges[2] is None
    assert [budget.used_bytes for budget in budgets] == [3 * MIB] * 3
    charges[0].size_bytes = 4096
    third = budgets[2].charge(MIB)
    third.release()
    third.release()
    del charges[1]
    assert budgets[1].used_bytes == 4096


def test_the_ranks_of_a_group_count_once(open_budget):
    first, second, other = open_budget(7), open_budget(7), open_budget(2**32 - 1)
    held = [first.charge(2 * MIB), other.charge(MIB), other.charge(2 * MIB, force=True)]
    held.append(second.charge(2 * MIB))
    assert all(held) and other.used_bytes == 5 * MIB
    assert second.charge(4096) is None


def test_only_the_sole_charge_of_the_host_may_be_larger(open_budget):
    budget, other = open_budget(), open_budget()
    large = budget.charge(7 * MIB)
    assert large and budget.charge(4096) is None and other.charge(4096) is None
    large.size_bytes = 4096
    assert other.charge(7 * MIB) is None


def test_the_share_of_a_process_that_stops_or_is_killed_comes_back(open_store, open_budget):
    survivor = open_budget()
    with open_store(disks=()) as store:
        outlives_its_store = store.pin_budget.charge(MIB)
    assert outlives_its_store and survivor.used_bytes == 0
    own = survivor.charge(4096)
    if (child := os.fork()) == 0:
        try:
            own.release()  # the parent's, so this must change nothing
            _held = open_budget().charge(MIB)
            os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            os._exit(1)
    os.waitpid(child, os.WUNTRACED)
    used_bytes = open_budget().used_bytes
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert used_bytes == MIB + 4096
    eventually(lambda: survivor.used_bytes == 4096)
    assert open_budget().used_bytes == 4096, "also once another process has taken its place"
