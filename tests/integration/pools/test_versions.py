"""The pools of the oldest supported SGLang."""

import os
import subprocess
import sys
from pathlib import Path

from tests.integration.pools.families import BEFORE_1_0, build, recording_counter
from tests.support.models import ROOT
from tests.support.server import OLD_SGLANG, sglang_path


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


def test_this_folder_passes_on_the_old_sglang():
    env = {**os.environ, "PYTHONPATH": sglang_path(OLD_SGLANG) or ""}
    # The copy kernel and the sharing between TP sizes do not depend on SGLang's version.
    chosen = "not old_sglang and not kernel and not any_tp_size"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen]
    run = subprocess.run(
        [*command, Path(__file__).parent], env=env, cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
