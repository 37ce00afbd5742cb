"""A plugin for either engine that lets a step interfere with ucm's copies, by a mode in a file.

    late             each load is held back on its stream, so that the engine is ready first
    late, no wait    the same, and the engine is told at once that the load has ended
    load, offload    a thread copies a pool of its own in that direction, without a pause

On the CPU platform it also gives ucm the CUDA copier over the host build of the kernels.
"""

import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path

MODE_VARIABLE = "UCM_TEST_MODE_FILE"
TRAFFIC_VARIABLE = "UCM_TEST_TRAFFIC"
LATE, LATE_WITHOUT_WAIT = "late", "late, no wait"
DELAYED = "gpu-check: delayed a load"
TRAFFIC_BEGAN, TRAFFIC_ENDED = "gpu-check: traffic began", "gpu-check: traffic ended"
# Each is about a quarter of a second: enough for the slowest launch of a small forward pass.
DELAYS = 4


def register():
    """Wraps the first copier that each process opens, which is the cache's."""
    from tests.gpu.machine import open_machine
    from ucm.transfer.paths import Paths

    original = Paths.open

    def open_first(paths, copy_path):
        Paths.open = original
        is_rehearsal = paths._device.device.type == "cpu"
        machine = open_machine(is_rehearsal)
        if is_rehearsal:
            copier = machine.open(paths._layouts, paths._host, paths._num_layers)
            run_streams_when_asked(machine)
        else:
            copier = original(paths, copy_path)
        if TRAFFIC_VARIABLE in os.environ:
            start_traffic(machine, is_rehearsal)
        elif copier.name == "cuda":  # The step fails on any other path.
            delay_loads(machine, copier)
        return copier

    Paths.open = open_first


def mode():
    return Path(os.environ[MODE_VARIABLE]).read_text()


def delay_loads(machine, copier):
    start_load = copier.load
    stream = copier.gpu.stream("load")
    # Loading the delaying kernel stalls the whole device, so that must not happen in a request.
    machine.queue(stream, lambda: None, late=True)
    stream.synchronize()

    def load(moves, fence):
        if mode() in (LATE, LATE_WITHOUT_WAIT):
            wipe_targets(machine, moves)
            for _ in range(DELAYS):
                machine.queue(stream, lambda: None, late=True)
            print(DELAYED, flush=True)
        copy = start_load(moves, fence)
        if mode() == LATE_WITHOUT_WAIT:
            copy.wait_layer = lambda layer: None
            copy.verdict = copy.done = copy.finish = lambda: True
        return copy

    copier.load = load


def wipe_targets(machine, moves):
    """A prefix may get its old slots back, whose KV would hide a load that came too late."""
    for move in moves:
        size = move.layout.page_size
        pages = move.indices[::size].long() // size
        for buffer in move.layout.buffers:
            buffer.view[pages] = 0
    machine.api.current_stream(machine.device).synchronize()


def run_streams_when_asked(machine):
    """A fake stream runs only while something waits for it, and the CPU computes at once.

    So run what a forward pass was told to wait for, and a load once the engine has found it busy.
    Nothing else runs, which makes every load as late as CUDA allows.
    """
    from ucm.transfer.cuda.launcher import Launch

    wait_layer, done = Launch.wait_layer, Launch.done

    def wait_and_catch_up(launch, layer):
        wait_layer(launch, layer)
        machine.api.current_stream(machine.device).synchronize()

    def ask_and_catch_up(launch):
        was_done = done(launch)
        launch.events[-1].synchronize()
        return was_done

    Launch.wait_layer, Launch.done = wait_and_catch_up, ask_and_catch_up


def start_traffic(machine, is_rehearsal):
    """The copies must come from this process: a GPU takes turns between processes."""
    from tests.gpu.traffic import Traffic, bytes_per_s

    traffic, resources = Traffic(machine, is_rehearsal), ExitStack()
    copier = traffic.open(resources.enter_context(traffic.private_tier()))
    way = traffic.by_ucm(copier, traffic.offsets)

    def copy_while_told(direction):
        print(TRAFFIC_BEGAN, flush=True)
        speed = bytes_per_s(way, direction, float("inf"), lambda: mode() != direction)
        print(f"{TRAFFIC_ENDED}: {copier.name} {speed:.0f}", flush=True)

    def follow_mode():
        with resources:
            while True:
                if (direction := mode()) in ("load", "offload"):
                    copy_while_told(direction)
                time.sleep(0.1)

    threading.Thread(target=follow_mode, name="gpu-check-traffic", daemon=True).start()
