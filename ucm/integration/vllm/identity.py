"""Names the KV of a vLLM engine. It lives in the scheduler, which sends the name to the workers.

Settings that only change rounding (parallel sizes, GPU, batch shapes) stay out of the name, so that
such engines share pages, except where vLLM promises bit-exact results.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ucm.config import Settings
from ucm.identity import Namespace, ingredients
from ucm.identity.checkpoint import Checkpoint
from ucm.identity.fingerprint import Evidence, Item, Unnamed, vouched
from ucm.identity.memo import memo_folder
from ucm.identity.namespace import digest, private_value
from ucm.identity.tracker import Tracker
from ucm.integration.vllm import media, refusals, siblings
from ucm.integration.vllm.adapters import NO_ADAPTER, Adapter, Adapters
from ucm.store.folders import Folder
from ucm.telemetry.faults import contained

# An ingredient's name: the part of `VllmConfig` that it comes from, and its options there.
_OPTIONS = {
    "quantization": ("model_config", "quantization quantization_config"),
    "model_options": (
        "model_config",
        "convert disable_sliding_window model_impl model_class_overrides code_revision",
    ),
    "loading": ("load_config", "model_loader_extra_config"),
    "cache_options": (
        "cache_config",
        "kv_cache_dtype_skip_layers mamba_cache_dtype mamba_ssm_cache_dtype use_replayssm "
        "use_kda_recoverssm kv_sharing_fast_prefill swa_bounded_replay",
    ),
    "attention": (
        "attention_config",
        "use_prefill_query_quantization disable_flashinfer_q_quantization indexer_kv_dtype "
        "use_non_causal use_trtllm_attention",
    ),
    "state": ("mamba_config", "enable_stochastic_rounding"),
    "speculation": ("speculative_config", "method quantization"),
    "lora": ("lora_config", "lora_dtype target_modules enable_tower_connector_lora"),
}
_MEDIA_OPTIONS = (
    *("media_io_kwargs", "mm_processor_kwargs", "mm_device_do_normalize", "mm_encoder_attn_dtype"),
    *("mm_encoder_fp8_scale_path", "video_pruning_rate", "video_pruning_method"),
)
_NUMERIC_VARIABLE = re.compile(
    r"(VLLM|FLASHINFER)_.*(QUANT|FP[48]|INT[48]|W[48]A|BF16|FP32|DTYPE|ROPE|STATE_LAYOUT|SHUFFLE"
    r"|VIDEO_LOADER|BATCH_INVARIANT).*|[QKV]_SCALE_CONSTANT"
)
# Loaders that read the checkpoint's own files. The others make up weights or receive them.
_FILE_FORMATS = {
    "auto", "bitsandbytes", "fastsafetensors", "gguf", "hf", "instanttensor", "mistral", "pt",
    "runai_streamer", "runai_streamer_sharded", "safetensors", "sharded_state",
}  # fmt: skip


_REMOTE_ENCODER = "another server may go on sending image features of the earlier weights"


class _Alone:
    """The scheduler has no peers to agree with."""

    def all_true(self, votes: Sequence[bool]) -> Sequence[bool]:
        return votes

    def gather(self, value: Any) -> list[Any]:
        return [value]


class Identity:
    """`pool` is vLLM's `BlockPool`, and `from_workers` the ingredients that only they know."""

    def __init__(
        self, config: Any, settings: Settings, pool: Any, from_workers: Mapping[str, str]
    ) -> None:
        self._pool = pool
        self.memo_folder = memo_folder(settings)
        self.adapters = Adapters(self.memo_folder)
        options = config.model_config.multimodal_config
        self._has_encoder = options is not None
        self._has_old_features = False  # in vLLM's cache of its encoder's outputs
        self._trusts_media_ids = settings.trust_media_ids
        # With both caches off, vLLM numbers images instead of hashing them, anew at each start.
        self._numbers_media = bool(
            options
            and options.mm_processor_cache_gb == 0
            and not config.cache_config.enable_prefix_caching
        )
        self._has_asked_for_reset = False
        model = _model_config(config)
        fixed = {**_fixed(config, settings), **ingredients.from_config(model), **from_workers}
        self.tracker = Tracker(
            _Alone(),
            True,
            ingredients.model_label(model),
            fixed,
            _evidence(config, settings, self.memo_folder),
            settings.trust_weight_version,
            str(config.model_config.served_model_name),
            _REMOTE_ENCODER if config.ec_transfer_config else "",
        )

    @property
    def namespace(self) -> Namespace | None:
        return self.tracker.namespace

    @property
    def _is_pool_empty(self) -> bool:
        pool = self._pool
        is_idle = pool.get_num_free_blocks() == pool.num_gpu_blocks - 1  # One is never free.
        return is_idle and not len(pool.cached_block_hash_to_block)

    def poll(self) -> None:
        """Call it before a request takes blocks. Caching resumes once nothing old is left."""
        tracker = self.tracker
        if tracker.awaits_flush or self.adapters.next_keys:
            if self._is_pool_empty and not self._has_old_features:
                self._has_asked_for_reset = False
                self.adapters.on_flush()
                tracker.on_flush()
            elif tracker.awaits_flush and not self._has_asked_for_reset:
                self._has_asked_for_reset = True
                tracker.report_awaited_flush("/reset_prefix_cache")
        if tracker.pending:
            tracker.poll()

    def on_other_weights(self) -> None:
        """The model or an adapter has changed, and either may be part of the encoder."""
        self._has_old_features = self._has_encoder

    def drop_old_features(self, reset_encoder_cache: Callable[[], None]) -> None:
        """vLLM keeps them through a reset. They can go only once no request is using them."""
        if self._has_old_features and self._is_pool_empty:
            reset_encoder_cache()
            self._has_old_features = False

    def adapter_of(self, request: Any) -> Adapter:
        return self.adapters.get(request.lora_request) if request.lora_request else NO_ADAPTER

    def on_step(self, ran: Mapping[int, bytes]) -> None:
        if self.adapters.on_step(ran):
            self.on_other_weights()

    def named_tokens(self, request: Any) -> int | None:
        """Up to where the request's block hashes stand for what runs. None is all the way."""
        if request.resumable:
            return 0  # With streaming input they can name tokens that have been discarded.
        if siblings.hides_media(request):
            return 0
        if self._numbers_media and request.mm_features:
            return int(request.mm_features[0].mm_position.offset)
        return None if self._trusts_media_ids else media.tokens_before_an_id(request)


class NoIdentity:
    """For serving without a cache, when there is nothing to name."""

    namespace: Namespace | None = None

    def poll(self) -> None:
        pass

    def adapter_of(self, request: Any) -> Adapter:
        return NO_ADAPTER

    def on_step(self, ran: Mapping[int, bytes]) -> None:
        pass

    def named_tokens(self, request: Any) -> int | None:
        return None


@contained("hashing the weights early", None)
def prepare(config: Any, settings: Settings) -> None:
    """Call it in each worker before the weights load. The memo hands the hashes on."""
    _model_config(config)
    _evidence(config, settings, memo_folder(settings))


def checkpoint_here(config: Any, settings: Settings) -> str:
    """Stands for the model's files on this host. It waits until they have been hashed."""
    evidence = Evidence(list(_evidence(config, settings, memo_folder(settings)).values()))
    while not evidence.wait(60):
        pass
    return evidence.value()[0]


def _model_config(config: Any) -> dict[str, Any]:
    """As it was at the first call, because some models write to it while they load."""
    model = config.model_config
    as_loaded = vars(model).setdefault("_ucm_hf_config", model.hf_config.to_dict())
    # Under --max-model-len -1, vLLM shortens the context only after RoPE has picked its table.
    length = -1 if model.original_max_model_len == -1 else model.max_model_len
    return {**as_loaded, "context_len": length}


def _fixed(config: Any, settings: Settings) -> dict[str, str]:
    cache, model = config.cache_config, config.model_config
    found = {
        **ingredients.from_engine("vllm", refusals.installed_version(), settings.old_pages_engine),
        **ingredients.from_environment(_NUMERIC_VARIABLE.fullmatch),
        "dtype": ingredients.dtype_name(model.dtype),
        "kv_dtype": cache.cache_dtype,
        "layout": str(cache.kv_cache_layout),
        "hash": _hash_chain(cache.prefix_caching_hash_algo),
        "tag": settings.namespace,
        "multimodal": _spell(model.multimodal_config, _MEDIA_OPTIONS),
        **{
            name: _spell(getattr(config, part), options.split())
            for name, (part, options) in _OPTIONS.items()
        },
    }
    if config.load_config.load_format in ("pt", "mistral", "hf", "bitsandbytes"):
        found["load_format"] = config.load_config.load_format  # These pick other files.
    if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
        from vllm.platforms import current_platform

        size, gpu = config.parallel_config.tensor_parallel_size, current_platform.get_device_name()
        found["deterministic"] = f"vllm={refusals.installed_version()},tp={size},gpu={gpu}"
    return {name: value for name, value in found.items() if value}


def _spell(part: Any, names: Sequence[str]) -> str:
    values = {name: getattr(part, name, None) for name in names}
    return ingredients.spell(ingredients.chosen(values, tuple(names)))


def _hash_chain(algorithm: str) -> str:
    """Without a seed, vLLM starts a chain of xxHash digests from random bytes."""
    if (seed := os.environ.get("PYTHONHASHSEED")) is not None:
        return f"{algorithm}#{digest(seed)}"
    return private_value() if algorithm.startswith("xxhash") else algorithm


def _evidence(config: Any, settings: Settings, memo: Folder | None) -> dict[str, Evidence]:
    version = vouched(settings.weight_version) if settings.weight_version else None
    weights, files = _files(config.model_config, config.load_config, memo, with_config=False)
    if version and settings.trust_weight_version:
        weights = version  # Named as the replicas are that reached this version by an update.
    evidence = {"weights": Evidence([weights], version)}
    if files:
        evidence["model_files"] = Evidence(files)
    draft = config.speculative_config and config.speculative_config.draft_model_config
    if draft and draft.model != config.model_config.model:
        loading = config.speculative_config.draft_load_config or config.load_config
        weights, files = _files(draft, loading, memo, with_config=True)
        evidence["draft"] = Evidence([weights, *files], version)
    return evidence


def _files(
    model: Any, loading: Any, memo: Folder | None, with_config: bool
) -> tuple[Item, list[Item]]:
    """The fingerprints of a model's weights, and of the files beside them."""
    if loading.load_format not in _FILE_FORMATS:
        return Unnamed(f"--load-format {loading.load_format} reads no checkpoint files"), []
    try:
        found = Checkpoint.find(
            model.model_weights or model.model, model.revision, loading.download_dir
        )
    except (OSError, Unnamed) as error:
        return Unnamed(str(error)), []
    weights = found.weights(memo, pickled=loading.load_format in ("pt", "bitsandbytes"))
    return weights, found.settings(memo, with_config=with_config, with_code=model.trust_remote_code)
