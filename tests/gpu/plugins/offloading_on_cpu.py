"""A vLLM plugin for rehearsals: the benchmarks' stand-in lets the OffloadingConnector copy."""

import os

from benchmarks.peers import vllm_stand_ins


def register():
    os.environ["PEER"] = "offloading"
    vllm_stand_ins.register()
