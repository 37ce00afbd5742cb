"""Every patch of SGLang's scheduler side; `arguments.py` has those of its launcher.

Each one hands over to the linker if that is ucm's, and otherwise only calls the original. So they
can stay in place across detach and re-attach, and beside another linker.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ucm.integration.patching import wrap
from ucm.integration.plugin import Refusal
from ucm.integration.sglang import compat
from ucm.integration.sglang.refusals import WITHOUT_UCM, names_ucm

if TYPE_CHECKING:
    from ucm.cache.wishes import Wishes
    from ucm.integration.sglang.admission.base import Admission
    from ucm.integration.sglang.length_limit import LengthLimit
    from ucm.integration.sglang.steps import Steps

Original = Callable[..., Any]


class _Linker(Protocol):
    """What the patches use of `UcmDirectLinker`."""

    admission: Admission
    length_limit: LengthLimit | None
    steps: Steps | None
    offload_parent: str | None
    offload_wishes: Wishes
    prefetch_rid: str

    def step(self) -> None: ...

    def drain_offloads(self) -> None: ...


def install() -> None:
    """Idempotent. Refuses an SGLang that lacks anything patched here."""
    problem = compat.report(check_features=True).problem
    if problem is not None:
        raise Refusal(problem)
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache import kv_cache_configurator, registry
    from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
        UnifiedCacheLinkerWrapper as Wrapper,
    )
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache as Tree

    from ucm.integration.sglang import identity, loading, token_ids
    from ucm.integration.sglang.pools.describe import plan_as_without_linker

    wrap(kv_cache_configurator, "_should_elide_dsa_index_k", plan_as_without_linker)
    wrap(registry, "default_radix_cache_factory", _make_tree)
    wrap(Scheduler, "init_tp_model_worker", loading.load_weights)
    wrap(Scheduler, "flush_cache", _flush_cache)
    wrap(Req, "init_next_round_input", _next_round)
    wrap(Tree, "check_hicache_events", _step)
    wrap(Wrapper, "match", _match)
    wrap(Wrapper, "release_request", _release_request)
    wrap(Wrapper, "_offload_node", _offload_node)
    wrap(Scheduler, "run_batch", _run_batch)
    wrap(Tree, "checkpoint", _checkpoint)
    wrap(Tree, "insert", _insert)
    wrap(ScheduleBatch, "_mamba_radix_cache_v2_req_prepare_for_extend", _track_state)
    wrap(ScheduleBatch, "_collect_deferred_mamba_cow_and_clear", _collect_state_copies)
    # SGLang 1.0 runs the inner method twice for a request that ends just after a branch point.
    inner = "_checkpoint_into_tree"
    wrap(Tree, inner if hasattr(Tree, inner) else "checkpoint_into_tree", _checkpoint_into_tree)
    if hasattr(Req, "bind_multimodal_cache_namespace"):
        wrap(Req, "bind_multimodal_cache_namespace", token_ids.bind_namespace)
    if compat.can_hold_requests():
        from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

        wrap(PrefillAdder, "preempt_to_schedule", _preempt)
        wrap(Wrapper, "prefetch", _enqueue)
        wrap(Wrapper, "_tail_hashes", _tail_hashes)
        wrap(Wrapper, "_start_prefetch_load", _start_prefetch_load)
        wrap(Tree, "check_prefetch_progress", _may_admit)
        wrap(Scheduler, "_can_chunk_before_verdict", _can_chunk_before_verdict)
    try:
        identity.install_hooks()
    except identity.IdentityError as error:
        raise Refusal(error) from None


def _ours(wrapper: Any) -> _Linker | None:
    linker = getattr(wrapper, "cache_linker", None)
    return linker if getattr(linker, "is_ucm", False) else None


def _make_tree(original: Original, ctx: Any) -> Any:
    """Stops start-up if SGLang picks another kind of cache, for which it silently has no linker."""
    from sglang.srt.runtime_context import get_memory

    from ucm.integration.sglang import kv_events
    from ucm.integration.sglang.ranks import Replica
    from ucm.integration.sglang.stopping import stop_replica

    tree = original(ctx)
    if names_ucm(get_memory()) and (tree.disable or getattr(tree, "linker", None) is None):
        stop_replica(
            f"SGLang keeps no prefix cache that ucm can extend for this model (it chose "
            f"{type(tree).__name__}{', disabled' if tree.disable else ''}). Change the flags "
            f"that its log names, or {WITHOUT_UCM}.",
            Replica(ctx.params, all_stages=True),
        )
    if names_ucm(get_memory()):
        kv_events.install(tree)
    return tree


def _flush_cache(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """Waits for the offloads first, because SGLang refuses a flush while any is under way."""
    wrapper: Any = getattr(scheduler.tree_cache, "linker", None)
    # In a pipeline the stages acknowledge offloads together, so waiting here would not help.
    linker = _ours(wrapper)
    if linker is not None and wrapper.pending_offloads and wrapper.cache.pp_size == 1:
        linker.drain_offloads()
        scheduler.tree_cache.check_hicache_events()
    return original(scheduler, *args, **kwargs)


def _next_round(
    original: Original, req: Any, tree_cache: Any = None, *args: Any, **kwargs: Any
) -> Any:
    match = functools.partial(original, req, tree_cache, *args, **kwargs)
    wrapper = getattr(tree_cache, "linker", None)
    if (linker := _ours(wrapper)) is None:
        return match()
    return linker.admission.next_round(wrapper, req, match)


def _step(original: Original, tree: Any) -> Any:
    if (linker := _ours(tree.linker)) is None:
        return original(tree)
    linker.step()
    result = original(tree)
    linker.admission.after_step()
    return result


def _match(original: Original, wrapper: Any, key: Any, req: Any, result: Any) -> Any:
    if (linker := _ours(wrapper)) is None:
        return original(wrapper, key, req, result)
    if linker.length_limit is not None and linker.length_limit.excludes(req):
        wrapper.hit_markers.pop(req.rid, None)
        return result
    req._ucm_device_tokens = result.device_prefix_len
    return linker.admission.match(wrapper, key, req, result, original)


def _release_request(original: Original, wrapper: Any, request: Any) -> Any:
    if (linker := _ours(wrapper)) is not None:
        linker.admission.release(compat.request_id(request))
    return original(wrapper, request)


def _offload_node(original: Original, wrapper: Any, node_id: Any, transfers: Any) -> Any:
    if (linker := _ours(wrapper)) is not None:
        if linker.length_limit is not None and linker.length_limit.holds_back:
            return None
        linker.offload_parent = compat.parent_hash(wrapper.cache, node_id)
    return original(wrapper, node_id, transfers)


def _checkpoint(original: Original, tree: Any, req: Any, *, up_to: int, **options: Any) -> None:
    from ucm.integration.sglang import wishes

    if (linker := _ours(tree.linker)) is None:
        original(tree, req, up_to=up_to, **options)
        return
    linker.offload_wishes = wishes.checkpoint_wishes(req, up_to)
    try:
        original(tree, req, up_to=up_to, **options)
    finally:
        linker.offload_wishes = wishes.NO_WISHES
    wishes.keep_prompt(tree, req, up_to)


def _checkpoint_into_tree(original: Original, tree: Any, req: Any, **options: Any) -> Any:
    from ucm.integration.sglang import offers

    insert = functools.partial(original, tree, req, **options)
    if (linker := _ours(tree.linker)) is None:
        return insert()
    return offers.checkpoint(tree.linker, req, linker.length_limit, insert)


def _insert(original: Original, tree: Any, params: Any) -> Any:
    if (linker := _ours(tree.linker)) is None or linker.length_limit is None:
        return original(tree, params)
    return linker.length_limit.insert(tree.linker, functools.partial(original, tree, params))


def _run_batch(original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    linker = _ours(getattr(scheduler.tree_cache, "linker", None))
    if linker is not None and linker.length_limit is not None:
        linker.length_limit.before_batch(batch)
    run = functools.partial(original, scheduler, batch, *args, **kwargs)
    if linker is None or linker.steps is None:
        return run()
    return linker.steps.run(scheduler, batch, run)


def _track_state(original: Original, batch: Any, req: Any) -> Any:
    from ucm.integration.sglang import restored_state

    wrapper = getattr(batch.tree_cache, "linker", None)
    if _ours(wrapper) is not None and restored_state.is_worth_keeping(wrapper, req):
        return restored_state.track(batch, req)
    return original(batch, req)


def _collect_state_copies(original: Original, batch: Any, reqs: Any) -> None:
    from ucm.integration.sglang import restored_state

    original(batch, reqs)
    restored_state.add_copies(batch, reqs)


def _enqueue(original: Original, wrapper: Any, req: Any) -> Any:
    if (linker := _ours(wrapper)) is None:
        return original(wrapper, req)
    return linker.admission.enqueue(wrapper, req, functools.partial(original, wrapper))


def _tail_hashes(
    original: Original, wrapper: Any, key: Any, result: Any, device_hit_len: int
) -> Any:
    """Staging needs the hashes before SGLang does. This spares it computing them again."""
    if (linker := _ours(wrapper)) is not None:
        pages = (len(key) - device_hit_len) // wrapper.cache.page_size
        if hashes := linker.admission.known_hashes(device_hit_len, pages):
            return hashes
    return original(wrapper, key, result, device_hit_len)


def _start_prefetch_load(
    original: Original, wrapper: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if (linker := _ours(wrapper)) is not None:
        linker.prefetch_rid = request.rid
    return original(wrapper, request, *args, **kwargs)


def _preempt(original: Original, adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    linker = _ours(getattr(adder.tree_cache, "linker", None))
    if linker is not None and not linker.admission.may_preempt(req.rid):
        return False
    return original(adder, req, *args, **kwargs)


def _can_chunk_before_verdict(original: Original, scheduler: Any, req: Any) -> Any:
    """Only a prefill server can run a request's next chunk while its stages are still loading."""
    return scheduler.disaggregation_mode.value == "prefill" and original(scheduler, req)


def _may_admit(original: Original, tree: Any, request: Any) -> Any:
    if (linker := _ours(tree.linker)) is None:
        return original(tree, request)
    ready = functools.partial(original, tree, request)
    return linker.admission.may_admit(tree.linker, request.rid, ready)
