"""What the stages of a pipeline settle at start-up, while they can still wait for each other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ucm.identity.fingerprint import Evidence, Unnamed
from ucm.integration.sglang.pools.base import PoolSet
from ucm.integration.sglang.ranks import Replica

# A stage's KV depends on the weights of the stages before it, and an update may fail in one alone.
UPDATE_DOUBT = "a pipeline's stage cannot tell whether the earlier stages were updated too"


def stage_ingredients(params: Any) -> dict[str, str]:
    """Gives each stage a namespace of its own. Without a pipeline there is nothing to add."""
    if params.pp_size == 1:
        return {}
    from sglang.srt.distributed.utils import get_pp_indices
    from sglang.srt.runtime_context import process_model_config

    layers = process_model_config().num_hidden_layers
    first, end = get_pp_indices(layers, params.pp_rank, params.pp_size)
    return {"layers": f"{first}-{end - 1}"}


def uneven_stages(pools: PoolSet, pipeline: Replica) -> str | None:
    """Why the pipeline cannot start, if a stage lacks a kind of pool. Every rank must call it.

    SGLang handles a window differently on a stage that stores none, so the stages would disagree.
    """
    kinds = pipeline.gather(frozenset(pool.source for pool in pools.pools))
    if len(set(kinds)) == 1:
        return None
    lacking = min(frozenset.union(*kinds) - frozenset.intersection(*kinds))
    return (
        f"one pipeline stage has no layer of the kind {lacking!r}, while another has. Give every "
        "stage a layer of each kind, with a smaller --pp-size or with SGLANG_PP_LAYER_PARTITION."
    )


def shared_evidence(evidence: Mapping[str, Evidence], params: Any) -> dict[str, Evidence]:
    """Waits for the fingerprints and keeps those on which all stages agree. Every rank calls it."""
    while not Evidence(list(evidence.values())).wait(60.0):
        pass
    values = {name: item.value() for name, item in evidence.items()}
    views = Replica(params, all_stages=True).gather(values)
    shared = dict(evidence)
    for name, (value, doubt) in values.items():
        if not doubt and any(view.get(name) != (value, "") for view in views):
            shared[name] = Evidence([Unnamed("the pipeline's stages did not load the same files")])
    return shared
