"""Captured rows stay right when SGLang writes them a step late, as overlap scheduling does."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang")

from sglang.srt.state_capturer.base import BaseTopkCapturer

from ucm.integration.sglang import hooks
from ucm.integration.sglang.captures import table_of


@pytest.fixture
def capturer():
    hooks.install()
    made = BaseTopkCapturer(8, 8, 1, 1, "cpu", "rows", True, allocate_host_cache=False)
    made.host_cache = SimpleNamespace(buffer=torch.zeros(8, 1, 1, dtype=torch.int32))
    return made


def forward(capturer, slots, values):
    capturer.capture(0, torch.tensor(values)[:, None])
    batch = SimpleNamespace(out_cache_loc=torch.tensor(slots), out_cache_loc_virtual=None)
    return capturer.on_forward_end(batch, False, None)


def read(table, slots):
    return table.read(torch.tensor(slots), table.writes_to_come()).flatten().tolist()


def test_a_read_includes_the_rows_that_sglang_has_yet_to_write(capturer):
    table = table_of(capturer.host_cache)
    forward(capturer, [1, 2], [11, 12]).finalize()
    forward(capturer, [5, 3, 7], [15, 13, 17])
    forward(capturer, [5], [25])
    assert read(table, [5, 1, 3, 2]) == [25, 11, 13, 12]


def test_restored_rows_outlast_a_late_write_to_their_slots(capturer):
    table = table_of(capturer.host_cache)
    forward(capturer, [0], [0])  # An idle pass, which is never written.
    finished_request = forward(capturer, [1, 2], [11, 12])
    table.restore(torch.tensor([2, 3]), torch.tensor([22, 23], dtype=torch.int32)[:, None, None])
    later = forward(capturer, [3], [33])
    assert read(table, [1, 2, 3]) == [11, 22, 33]
    finished_request.finalize()
    later.finalize()
    assert table.rows.flatten().tolist()[1:4] == [11, 22, 33]
    assert table.writes_to_come() == []
