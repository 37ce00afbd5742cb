"""A server plugin: while the file `_UCM_HOLD` exists, offloads wait until somebody drains them."""

import os
import threading


def register():
    from ucm.cache.offloads import Offloads

    draining = threading.Event()

    def run_job(self, *args, original=Offloads._run_job):
        if os.path.exists(os.environ["_UCM_HOLD"]) and draining.wait(20):
            print("A HELD OFFLOAD WAS DRAINED", flush=True)
        return original(self, *args)

    def drain(self, original=Offloads.drain):
        draining.set()
        original(self)
        draining.clear()

    Offloads._run_job, Offloads.drain = run_job, drain
