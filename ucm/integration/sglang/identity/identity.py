"""A linker's view of the namespace.

In a pipeline each stage has a namespace of its own. A stage's KV also depends on the weights of the
stages before it, so all stages compare their fingerprints at start-up. They cannot compare them
while they serve, which is why their pages are private after a weight update.
"""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from ucm.config import Settings
from ucm.identity.fingerprint import Evidence, Unnamed, vouched
from ucm.identity.ingredients import (
    dtype_name,
    from_config,
    from_engine,
    from_environment,
    model_label,
)
from ucm.identity.memo import memo_folder
from ucm.identity.namespace import Namespace
from ucm.identity.tracker import Tracker
from ucm.integration.sglang import compat, legacy, media
from ucm.integration.sglang.identity import ingredients, weight_updates
from ucm.integration.sglang.identity.sources import Sources
from ucm.integration.sglang.ranks import Replica, current_ranks

_STAGE_DOUBT = "a pipeline's stage cannot tell whether the earlier stages were updated too"


class Identity:
    """Build one per linker, on the scheduler thread.

    The first in a process is a collective over the replica's ranks, and waits a bounded time for
    the fingerprints. Later ones pick up its state, with any update that happened in between.
    """

    def __init__(
        self, server_args: Any, params: Any, settings: Settings, pool_ingredients: Mapping[str, str]
    ) -> None:
        # Called on the scheduler thread before weights change or device memory is released. It
        # must wait for the offloads in flight, and drop the hits promised under the old namespace.
        self.before_weights_change: Callable[[], object] = lambda: None
        media.trusts_ids = settings.trust_media_ids or compat.can_hold_requests()
        process = weight_updates.process
        if process.tracker is None:
            process.tracker = _start_tracker(server_args, params, settings, pool_ingredients)
        self.tracker = process.tracker
        self.tracker.drain = self._drain

    @property
    def namespace(self) -> Namespace | None:
        """None: no hits and no writes. Equal on all ranks, and one object until it changes."""
        return self.tracker.namespace

    def close(self) -> None:
        if self.tracker.drain == self._drain:
            self.tracker.drain = lambda: None

    def _drain(self) -> None:
        self.before_weights_change()


def _start_tracker(
    server_args: Any, params: Any, settings: Settings, pool_ingredients: Mapping[str, str]
) -> Tracker:
    kv_dtype = params.token_to_kv_pool_allocator.get_kvcache().dtype
    model, fixed, evidence = describe_engine(server_args, settings, params.page_size, kv_dtype)
    for name, value in {**pool_ingredients, **_stage_ingredients(params)}.items():
        clashes = name in evidence or fixed.get(name, value) != value
        fixed[f"pool_{name}" if clashes else name] = value
    logs = current_ranks().is_designated
    trust = settings.trust_weight_version
    doubt = _update_doubt(model)
    if params.pp_size > 1:
        evidence = _shared_evidence(evidence, params)
        logs, trust, doubt = current_ranks().is_first_in_replica_on_host, False, _STAGE_DOUBT
    return Tracker(Replica(params), logs, model, fixed, evidence, trust, _served_name(), doubt)


def _update_doubt(model: str) -> str:
    """What outlasts an update and a flush, although it was computed from the weights."""
    from sglang.srt.runtime_context import get_context

    if get_context().resolved_server_args_dict().get("language_only"):
        return "another server may go on sending image features of the earlier weights"
    if model.startswith("PaddleOCRVL"):
        return "SGLang keeps this model's position embeddings from before the update"
    return ""


def _stage_ingredients(params: Any) -> dict[str, str]:
    if params.pp_size == 1:
        return {}
    from sglang.srt.distributed.utils import get_pp_indices
    from sglang.srt.runtime_context import process_model_config

    layers = process_model_config().num_hidden_layers
    first, end = get_pp_indices(layers, params.pp_rank, params.pp_size)
    return {"layers": f"{first}-{end - 1}"}


def _shared_evidence(evidence: Mapping[str, Evidence], params: Any) -> dict[str, Evidence]:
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


def _served_name() -> str:
    from sglang.srt.runtime_context import get_context

    name = str(get_context().resolved_server_args_dict().get("served_model_name") or "")
    # The default is the model's path, and the address of a bucket can hold credentials.
    return urlsplit(name).path.lstrip("/") if "://" in name else name


def describe_engine(
    server_args: Any, settings: Settings, page_size: int, kv_dtype: object
) -> tuple[str, dict[str, str], dict[str, Evidence]]:
    """This rank's model label, the ingredients known now, and those made of files."""
    from sglang.srt.arg_groups.arg_utils import namespace_of
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import get_context

    args = get_context().resolved_server_args_dict()
    # The model runner's config will not do, because loading writes paths and TP padding into it.
    # This one is built from the same parse of config.json, which SGLang has cached.
    model_config = ModelConfig.from_server_args(server_args)
    config = model_config.hf_config.to_dict()
    groups = namespace_of(type(server_args))
    fixed = {
        "dtype": dtype_name(model_config.dtype),
        "kv_dtype": ingredients.kv_dtype(args["kv_cache_dtype"], kv_dtype),
        "page_size": str(page_size),
        **({"tag": settings.namespace} if settings.namespace else {}),
        **from_config(config),
        **ingredients.from_arguments(args, [name for name in groups if groups[name] == "model"]),
        **from_engine("sglang", str(compat.installed_version()), settings.old_pages_engine),
        **from_environment(ingredients.changes_kv),
        **ingredients.from_determinism(args),
    }
    evidence = _startup_evidence(args, model_config.model_path, settings)
    return model_label(config), fixed, evidence


def _startup_evidence(
    args: Mapping[str, Any], base_path: str, settings: Settings
) -> dict[str, Evidence]:
    read = [base_path, *legacy.checkpoints_read()]  # perhaps before our hooks were in place
    process = weight_updates.process
    process.memo_folder = memo_folder(settings)
    sources, process.sources = process.sources or Sources(process.memo_folder), None
    evidence = sources.at_startup(args, read, settings.weight_version)
    if settings.weight_version and settings.trust_weight_version:
        # This gives the namespace of a replica that reached the same version by an update.
        evidence["weights"] = Evidence([vouched(settings.weight_version)])
    return evidence
