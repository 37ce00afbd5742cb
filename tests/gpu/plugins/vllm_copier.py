"""copier.py for vLLM. It also logs each replay of a full CUDA graph."""

import os

from tests.gpu.plugins import copier

FULL_GRAPH = "gpu-check: replayed a full graph"
TIMED_VARIABLE = "UCM_TEST_TIMED"  # If it is set, the worker is left as users have it.


def register():
    from ucm.transfer.paths import Paths

    copier.register()
    if TIMED_VARIABLE in os.environ:
        return
    open_first = Paths.open

    def open_in_worker(*arguments):
        watch_worker()
        return open_first(*arguments)

    Paths.open = open_in_worker


def watch_worker():
    """Not before a worker has its pools, since vLLM loads its plugins in every process."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    from ucm.integration.vllm import worker

    assert worker.BRIEF_LOAD_S
    worker.BRIEF_LOAD_S = 0  # Every load then spans steps, as a long one does.
    replay = CudaGraphManager.run_fullgraph

    def replay_and_log(*arguments, **options):
        print(FULL_GRAPH, flush=True)
        return replay(*arguments, **options)

    CudaGraphManager.run_fullgraph = replay_and_log
