"""Starts vLLM as far as it can get without weights, and serves requests with stamps for KV.

vLLM's own code resolves the arguments, builds the first rank's model and draft without memory,
chooses their backends and plans the cache. Its real scheduler then drives ucm's real connector.
"""

import contextlib
import dataclasses
import functools
import importlib
import os
import re
import shlex
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch

from tests.recipes import models, pretend
from tests.recipes.recipe import Launch, Refused
from ucm.integration.plugin import Refusal, is_switched_on

FREE_BYTES = 60 << 30  # what the weights leave of a GPU
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "UCM_HOST_SIZE": "512MiB",
    # With a fixed wait, no hit is declined for being slower than a model that takes no time.
    "UCM_STAGE_TIMEOUT_MS": "60000",
}
OPERATORS = ("_C", "_moe_C", "_flashkda_C", "_flashmla", "_qutlass", "_vllm_fa")
KERNEL_PACKAGES = (
    *("mooncake", "cuda.tile", "vllm._C", "vllm._C_stable_libtorch", "vllm._flashkda_C"),
    *("vllm._moe_C", "vllm._moe_C_stable_libtorch", "vllm._qutlass_C"),
    *("vllm._flashmla_C", "vllm._flashmla_extension_C", "vllm.vllm_flash_attn.cute"),
    *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
    *("vllm.third_party.deep_gemm", "vllm.third_party.fmha_sm100"),
)
# These differ between any two starts.
RANDOM = re.compile(r"instance_id|mm_shm_cache_buffer_name|.*_port(_list)?")


def prepare(gpu):
    os.environ.update(VARIABLES)
    pretend.pretend(gpu, KERNEL_PACKAGES)
    _pretend_operators()
    from vllm import platforms

    platforms.builtin_platform_plugins.clear()
    platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    from torch.distributed import _symmetric_memory
    from vllm.model_executor.models import registry
    from vllm.utils import flashinfer

    registry._run_in_subprocess = lambda function: function()
    # vLLM would ask NVIDIA's server for FlashInfer's kernels.
    pretend.answer(flashinfer, has_nvidia_artifactory=True, has_flashinfer_cubin=True)
    _symmetric_memory.empty, _symmetric_memory.rendezvous = torch.empty, mock.MagicMock()
    for module in ("vllm.v1.worker.gpu_worker", "tests.integration.vllm.simulation"):
        importlib.import_module(module)
    backend = importlib.import_module("vllm.v1.attention.backends.flashinfer")
    pretend.answer(backend, _get_multi_ctas_kv_counter_buffer=None)


def _pretend_operators():
    """vLLM asks its compiled operators what the GPU supports. Here they say yes to everything."""
    find, register_fake = torch._ops._OpNamespace.__getattr__, torch.library.register_fake

    def find_or_make_up(space, name):
        if space.name.startswith(OPERATORS) and not name.startswith("__"):
            with contextlib.suppress(AttributeError):
                return find(space, name)
            setattr(space, name, mock.MagicMock(return_value=True))
            return getattr(space, name)
        return find(space, name)

    def register_if_real(operator, function=None, **options):
        if isinstance(operator, str) and operator.startswith(OPERATORS):
            return function or (lambda decorated: decorated)
        return register_fake(operator, function, **options)

    torch._ops._OpNamespace.__getattr__ = find_or_make_up
    torch.library.register_fake = register_if_real


def launch(recipe, folder):
    from vllm.config import set_current_vllm_config

    os.environ["VLLM_CACHE_ROOT"] = str(folder.parent / "vllm")
    try:
        config = _resolve(recipe, folder)
        _join_groups(config.parallel_config)
        with set_current_vllm_config(config), pretend.TensorsOn("meta"):
            _build_models(config)
            cache, kernel_blocks = _plan_cache(config)
    except Refusal as refusal:
        raise Refused(str(refusal).removeprefix("ucm cannot start: ")) from None
    facts = dict(_facts(config))
    facts |= {"pool.blocks": str(cache.num_blocks), "pool.groups": str(cache.kv_cache_groups)}
    for name, layer in config.compilation_config.static_forward_context.items():
        if hasattr(layer, "get_attn_backend"):
            facts[f"backend.{name}"] = layer.get_attn_backend().get_name()
    assert (config.kv_transfer_config is not None) == is_switched_on()
    if not is_switched_on():
        return Launch(facts)
    _assert_covered_once(config, cache.kv_cache_groups, kernel_blocks)
    return Launch(facts, _serve(config, cache.kv_cache_groups, kernel_blocks))


def _resolve(recipe, folder):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    pretend.answer(type(current_platform), device_count=pretend.GPUS_IN_A_HOST)
    given = ["--model", str(folder), "--skip-tokenizer-init", *shlex.split(recipe.flags)]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args = EngineArgs.from_cli_args(parser.parse_args(given))
    if (method := (args.speculative_config or {}).get("method", "mtp")) != "mtp":
        draft = _draft(method, models.MODELS[recipe.model])
        args.speculative_config["model"] = str(models.write(draft, folder.parent / "draft"))
    return args.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _draft(method, target):
    target = target.get("text_config", target)
    sizes = target["hidden_size"], 32, 8, 8192, target["vocab_size"], 1 << 20
    inputs = {"mask_token_id": 4, "target_layer_ids": [1, 9, 17]}
    return {
        **models.named(
            {"dflash": "DFlashDraftModel", "dspark": "Qwen3DSparkModel"}[method], "qwen3"
        ),
        **models.body(3, *sizes, head_dim=128),
        **inputs,
        "dflash_config": inputs | {"use_swa": True, "swa_window_size": 2048},
        "block_size": 7,
        "markov_rank": 256,
    }


def _join_groups(parallel):
    """The first rank's view of its groups, whose other ranks are never asked."""
    from vllm.distributed import parallel_state

    tp, dp = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = dict.fromkeys(("_TP", "_ETP", "_WORLD"), tp) | dict.fromkeys(("_EP", "_EPLB"), tp * dp)
    sizes |= {"_DP": dp, "_PP": 1, "_DCP": parallel.decode_context_parallel_size, "_PCP": 1}
    for name, size in sizes.items():
        group = mock.MagicMock(world_size=size, rank=0, rank_in_group=0, local_rank=0)
        group.configure_mock(ranks=list(range(size)), is_first_rank=True, is_last_rank=size == 1)
        group.device, group.device_group = torch.device("meta"), mock.MagicMock()
        pretend.answer(group.device_group, size=size, rank=0)
        setattr(parallel_state, name, group)
    pretend.answer(parallel_state, in_the_same_node_as=[False])


def _build_models(config):
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("meta"))
    kimi = "vllm.models.kimi_k3.nvidia.ops.latent_moe_tail.KimiK3LatentMoETailOp.initialize"
    if "Kimi" in config.model_config.architecture:
        # This kernel would set up memory that the ranks share.
        mock.patch(kimi).start().return_value.contract.max_num_tokens = 16
    torch.ops._flashkda_C.get_workspace_size.return_value = 1024
    loader, drafting = get_model_loader(config.load_config), config.speculative_config
    layers = config.compilation_config.static_forward_context
    with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        loader.create_model(config, config.model_config)
        of_target = set(layers)
        if drafting:
            loader.create_model(config, drafting.draft_model_config)
    for name in layers.keys() - of_target:
        layers[name].is_draft_layer = True
    current_platform.update_block_size_for_backend(config)


def _plan_cache(config):
    """The first rank's `KVCacheConfig`, and the block size of each group's kernel."""
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu import attn_utils
    from vllm.v1.worker.worker_base import WorkerBase

    worker, executor = SimpleNamespace(vllm_config=config), mock.MagicMock()
    executor.get_kv_cache_layer_configs = lambda: [attn_utils.get_kv_cache_layer_configs(config)]
    pretend.answer(
        executor,
        get_supported_kv_cache_layouts=[WorkerBase.get_supported_kv_cache_layouts(worker)],
        extensible_kv_cache_unsupported_reason=None,
        determine_available_memory=[FREE_BYTES],
        compile_or_warm_up_model=[],
    )
    EngineCore._initialize_kv_caches(mock.Mock(model_executor=executor), config)
    ((cache,),) = executor.initialize_from_config.call_args.args
    pretend.answer(attn_utils.AttentionGroup, create_metadata_builders=None)
    pretend.answer(attn_utils, get_attn_cg_support=None)
    return cache, attn_utils.init_attn_backend(cache, config, torch.device("meta"))[2]


def _facts(part, prefix=""):
    """Every field of a configuration and of its parts, by its dotted name."""
    for field in dataclasses.fields(part):
        name, value = prefix + field.name, getattr(part, field.name, None)
        if dataclasses.is_dataclass(type(value)) and not hasattr(value, "to_json_string"):
            yield from _facts(value, f"{name}.")
        elif not RANDOM.fullmatch(field.name):
            value = list(value) if field.name == "static_forward_context" else value
            yield name, re.sub(r" at 0x\w+| id='\d+'", "", str(value))


def _assert_covered_once(config, groups, kernel_blocks):
    """ucm's pools hold each byte that vLLM's prefix cache keeps, and no head more than once."""
    from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
    from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec
    from vllm.v1.worker.utils import allocate_kv_cache

    from ucm.cache.base import Topology
    from ucm.integration.vllm import pools

    cache, ranks = get_kv_cache_config_from_groups(config, groups, 2), _ranks(config)
    layout = config.cache_config.get_resolved_kv_cache_layout()
    tensors = allocate_kv_cache(cache, torch.device("cpu"), layout, kernel_blocks)
    layers = config.compilation_config.static_forward_context
    topology = Topology(0, ranks, token_ranks=_token_ranks(config))
    found = pools.describe_pools(cache, tensors, topology, pools.model_heads(layers))
    stored = {
        (table.group, buffer.view.data_ptr()): (buffer.view.numel(), table.format.parts)
        for pool, table in zip(found.pools, found.tables, strict=True)
        for buffer in pool.layout.buffers
    }
    for number, group in enumerate(groups):
        for name, spec in group.kv_cache_specs.items() if group.prefix_cacheable else ():
            size, parts = stored[number, tensors[name].data_ptr()]
            assert size == tensors[name].nbytes, f"ucm covers {size} bytes of {name}"
            most = 1 if isinstance(spec, MLAAttentionSpec) else _model_heads(config, name)
            most *= topology.token_ranks if spec.dcp_sharded else 1
            most = ranks if isinstance(spec, MambaSpec) else most
            assert parts <= most, f"ucm stores {parts} parts of {name}, which has {most}"


def _ranks(config):
    return config.parallel_config.tensor_parallel_size


def _token_ranks(config):
    return config.parallel_config.decode_context_parallel_size


def _model_heads(config, name):
    is_draft = config.compilation_config.static_forward_context[name].is_draft_layer
    model = config.speculative_config.draft_model_config if is_draft else config.model_config
    return model.get_total_num_kv_heads()


def _hosts(config, folder):
    """If the replica spans hosts, the second of the two ranks has tiers of its own."""
    away = {"UCM_HOST_PATH": folder, "UCM_DISK_SIZE": "0"}
    return [{}, away] if config.parallel_config.nnodes_within_dp > 1 else None


def _serve(config, groups, kernel_blocks):
    """Returns the page size. To save memory, few ranks run, with one layer of each shape."""
    from tests.integration.vllm.simulation import Simulation, compare_with_own_cache

    def one_of_each(specs):
        return {name: spec for spec, name in {spec: name for name, spec in specs.items()}.items()}

    groups = [dataclasses.replace(g, kv_cache_specs=one_of_each(g.kv_cache_specs)) for g in groups]
    unit = max(256, *(group.block_size * _token_ranks(config) for group in groups))
    lengths = [(3 * unit, 4), (3 * unit + 1, 4), (3 * unit + 2, 4), (3 * unit - 20, 40)]
    kinds = {group.manager_cls.__name__ for group in groups}
    has_own_draft = config.speculative_config and config.speculative_config.method != "mtp"
    assert not has_own_draft or "DFlashSlidingWindowManager" in kinds
    if has_own_draft or "ChunkedLocalAttentionManager" in kinds:
        lengths.append((9000, 4))  # It ends beyond the first chunk, and beyond a draft's window.
    tokens = sum(prompt + 2 * unit for prompt, _ in lengths)
    blocks = 4 * sum(tokens // group.block_size + 16 for group in groups)
    heads = functools.partial(_model_heads, config)
    ranks = max(min(2, _ranks(config)), _token_ranks(config))
    with (
        tempfile.TemporaryDirectory(prefix="ucm-test-", dir="/dev/shm") as folder,
        Simulation(
            config, groups, blocks, heads, ranks, kernel_blocks, hosts=_hosts(config, folder)
        ) as simulation,
    ):
        assert all(compare_with_own_cache(simulation, lengths))
        counts = simulation.counts
        assert counts["largest batch"] > 1 and counts["checked blocks"]
        assert bool(counts["rejected drafts"]) == bool(config.speculative_config)
    return simulation.page_size
