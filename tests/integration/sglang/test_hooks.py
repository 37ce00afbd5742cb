"""The table of patches is complete, and refuses an SGLang that no longer fits it."""

import ast
from pathlib import Path

import pytest

pytest.importorskip("sglang")

from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler_components.weight_updater import (
    SchedulerWeightUpdaterManager as Updater,
)
from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from ucm.integration.plugin import Refusal
from ucm.integration.sglang import compat, hooks

SOURCES = [ast.parse(path.read_text()) for path in Path(hooks.__file__).parent.rglob("*.py")]
NAMED_TUPLES = {"_make", "_replace"}


def foreign_names(node):
    """The names that `node` takes from another object or module."""
    match node:
        case ast.Attribute(value=ast.Name(id="self")):
            return []
        case ast.Attribute(attr=name):
            return [name]
        case ast.ImportFrom(names=names):
            return [alias.name for alias in names]
        case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
            return [name]
    return []


def test_every_private_name_that_ucm_uses_has_a_row(monkeypatch):
    rows = [*hooks.ARGUMENTS, *hooks.RESOLUTION, *hooks.scheduler_rows()]
    monkeypatch.setattr(compat, "can_hold_requests", lambda: False)
    rows += hooks.scheduler_rows()
    listed = {row.target.replace(":", ".").rpartition(".")[2] for row in rows}
    used = {name for tree in SOURCES for node in ast.walk(tree) for name in foreign_names(node)}
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    assert "_pp_sync" in private and private - listed - NAMED_TUPLES == set()


def test_installing_again_changes_nothing():
    hooks.install()
    patched = Updater.update_weights_from_disk, UnifiedRadixCache.check_hicache_events
    hooks.install()
    assert patched == (Updater.update_weights_from_disk, UnifiedRadixCache.check_hicache_events)


def test_a_new_method_that_only_reads_the_weights_is_accepted(monkeypatch):
    monkeypatch.setattr(Updater, "get_weight_statistics", lambda self: None, raising=False)
    assert hooks.missing() == []


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (Updater, "stream_weights", lambda self, recv_req: None),
        (io_struct, "PatchWeightsReqInput", object),
        (Updater, "update_weights_from_ipc", None),
        (common, "_req_radix_key", None),
        (UnifiedRadixCache, "_all_reduce_attn_groups", lambda self, op, tensor: None),
    ],
)
def test_a_name_that_is_unknown_missing_or_changed_is_refused(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value, raising=False)
    with pytest.raises(Refusal, match=name):
        hooks.install()
