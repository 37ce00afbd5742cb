"""The pools of the oldest supported SGLang, and the pages that earlier releases of ucm stored."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.sglang.pools.families import BEFORE_1_0, FAMILIES, build, recording_counter
from tests.support.models import ROOT
from tests.support.server import OLD_SGLANG, sglang_path
from ucm.integration.sglang.pools.base import UnsupportedPool
from ucm.integration.versions import Releases

# What format 2's release made of each family. Stored pages are found by these words.
RELEASED = json.loads(Path(__file__).with_name("released_layouts.json").read_text())


@pytest.mark.skipif(BEFORE_1_0, reason="the layouts are those of SGLang 1.0")
@pytest.mark.parametrize("family", RELEASED)
def test_a_released_layout_keeps_its_name(family):
    assert build(family).describe().ingredients == RELEASED[family]


def test_the_counter_reaches_recurrent_state_where_sglang_leaves_that_to_the_linker():
    model = build("mamba gqa")
    pools, counter = model.describe(), recording_counter()
    if not BEFORE_1_0:
        assert pools.counter_readers == ()
        return
    pools.bind_counter(counter)
    model.state.pool.mamba2_layer_cache(2)
    pools.unbind_counter()
    model.state.pool.mamba2_layer_cache(4)
    assert counter.waits == [2]


@pytest.mark.long
def test_this_folder_passes_on_the_old_sglang(tmp_path):
    env = ["env", "--chdir", ROOT, f"PYTHONPATH={sglang_path(OLD_SGLANG) or ''}"]
    # The copy kernel and the sharing between TP sizes do not depend on SGLang's version.
    chosen = "not old_sglang and not kernel and not any_tp_size"
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tmp", "-k", chosen]
    command = [*env, sys.executable, "-m", "pytest", *options, Path(__file__).parent]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-8000:] + done.stderr


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(Releases, "installed", lambda _: "1.7.0")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_the_self_check_of_an_untested_sglang(family, untested):
    assert build(family).describe().pools


def test_the_self_check_refuses_layers_that_overlap(untested):
    model = build("gqa")
    model.kv.pool.k_buffer[1] = model.kv.pool.k_buffer[0]
    with pytest.raises(UnsupportedPool, match="two of its blocks overlap"):
        model.describe()


def test_the_self_check_refuses_bytes_beside_those_that_ucm_knows(untested):
    model = build("mla")
    pool, keys = model.kv.pool, model.kv.pool.kv_buffer[0]
    both = keys.new_zeros(*keys.shape[:2], keys.shape[2] + 1)
    pool.kv_buffer[0], pool.inline_scales = both[..., :-1], both[..., -1:]
    with pytest.raises(UnsupportedPool, match=r"bytes of \w+\.inline_scales are in no block"):
        model.describe()
