"""Starts SGLang as far as the first rank can get without weights.

SGLang's own code resolves the arguments, sizes and builds the KV pools of the model and its draft,
and makes the prefix tree, which creates ucm's real linker. The pools lie in untouched host memory.
"""

import contextlib
import importlib
import itertools
import os
import re
import shlex
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch

from tests.recipes import pretend
from tests.recipes.recipe import Launch, Refused
from ucm.integration.plugin import Refusal, is_switched_on

FREE_GIB = 40  # what the weights leave of a GPU
GROUPS = ("tp", "attn_tp", "attn_cp", "pp")
ADDRESS_TYPES = (torch.int32, torch.int64, torch.uint64)  # of tables of slots and of pointers
# Workspaces, and snapshots of recurrent state that last for one check of a draft.
SCRATCH = re.compile(r"\._?(dq_|intermediate_)")
VARIABLES = {"SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1", "UCM_HOST_SIZE": "1GiB"}


def prepare(gpu):
    os.environ.update(VARIABLES)
    pretend.pretend(gpu, ["sgl_kernel", "sgl_deep_gemm"])
    for module in ("managers.scheduler", "model_executor.model_runner", "models.registry"):
        importlib.import_module(f"sglang.srt.{module}")
    # This reads the signature of one of FlashInfer's kernels, which are pretended.
    kimi = importlib.import_module("sglang.srt.arg_groups.model_overrides.kimi_k3")
    pretend.answer(kimi, _require_kimi_k3_cutedsl_dcp_support=None)


def launch(recipe, folder):
    from sglang.srt import runtime_context as context

    args = _resolve(folder, recipe.flags)
    context.publish(args, role="scheduler", ranks=context.SpawnRanks(0, None, 0))
    parallel = context.get_parallel()
    groups = {f"{name}_group": _group(getattr(parallel, f"{name}_size")) for name in GROUPS}
    with parallel.override(**groups, world_group=groups["tp_group"]), pretend.TensorsOn("cpu"):
        runner, draft = _allocate(args)
        with _recording_layouts() as layouts:
            tree = _build_tree(args, runner, draft)
            linker = getattr(tree.linker, "cache_linker", None)
    facts = context.get_context().resolved_server_args_dict()
    facts |= {f"pool.{name}": value for name, value in vars(runner.memory_pool_config).items()}
    assert (linker is not None) == is_switched_on()
    if linker is not None:
        pools = [each.token_to_kv_pool for each in (runner, draft) if each]
        assert_covered([*pools, runner.token_to_kv_pool_allocator.state], layouts)
    return Launch({name: str(value) for name, value in facts.items()}, tree.page_size)


def _resolve(folder, flags):
    """All that the launching process does before it starts the schedulers."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    given = ["--model-path", str(folder), "--skip-tokenizer-init", "--random-seed", "0"]
    try:
        load_plugins()
        args = prepare_server_args([*given, *shlex.split(flags)])
        args.resolve_once()
        args.check_server_args()
    except Refusal as refusal:
        raise Refused(str(refusal).removeprefix("ucm cannot start: ")) from None
    return args


@contextlib.contextmanager
def _recording_layouts():
    from ucm.integration.sglang.pools import describe

    def assemble(*args, original=describe.assemble):
        pools, ingredients = original(*args)
        layouts.extend(pool.layout for pool in pools)
        return pools, ingredients

    layouts = []
    with mock.patch.object(describe, "assemble", assemble):
        yield layouts


def _group(size):
    """The first rank's view of a group, whose other ranks are never asked."""
    return SimpleNamespace(
        world_size=size, rank_in_group=0, is_first_rank=True, is_last_rank=size == 1, cpu_group=None
    )


def _allocate(args):
    """The runners of the model and of its draft, if it has one, each with its pools."""
    from sglang.srt import runtime_context as context
    from sglang.srt.configs import model_execution
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.mem_cache import kv_cache_configurator

    pretend.answer(kv_cache_configurator, get_available_gpu_memory=FREE_GIB)
    # The kernels of recurrent layers bear on the pool. Those of experts need the model's classes.
    model_execution._with_moe_and_layout = lambda role, config, choices: choices
    config = ModelConfig.from_server_args(args)
    choices = model_execution.resolve_model_execution_configs(
        {model_execution.ModelRole.TARGET: config}
    )
    context.install_model_execution_configs(choices)
    runner = _runner(args, config)
    if runner.spec_algorithm.is_none():
        return runner, None
    return runner, _runner(args, ModelConfig.from_server_args(args, is_draft_model=True), runner)


def _runner(args, config, target=None):
    """A `ModelRunner` as it stands once it has allocated its pools, but for the model."""
    from sglang.srt import runtime_context as context
    from sglang.srt.model_executor import model_runner as module

    runner, is_draft = object.__new__(module.ModelRunner), target is not None
    model = SimpleNamespace(quant_config=None, modules=list, layers=[])
    algorithm = module.SpeculativeAlgorithm.from_string(context.get_spec().speculative_algorithm)
    common = {"model_config": config, "is_draft_worker": is_draft}
    shared = ("req_to_token_pool", "sampling_params_pool", "token_to_kv_pool_allocator")
    vars(runner).update(
        common | {name: getattr(target, name, None) for name in (*shared, "memory_pool_config")},
        server_args=args,
        model=model,
        device="cpu",
        gpu_id=0,
        dtype=config.dtype,
        pp_group=context.get_parallel().pp_group,
        page_size=context.get_schedule().page_size,
        spec_algorithm=algorithm,
        is_hybrid_swa=config.is_hybrid_swa,
        is_hybrid_swa_compress=config.is_hybrid_swa_compress,
        use_mla_backend=config.attention_arch == module.AttentionArch.MLA,
        sliding_window_size=module.resolve_sliding_window_size(model, config),
        layer_info=module.resolve_layer_indices(model=model, draft_model_idx=None, **common),
        pre_model_load_memory=FREE_GIB,
        forward_stream=None,
        draft_model_idx=None,
        draft_attention_backend=None,
        mtp_draft_device_pools=(),
        mtp_draft_mamba_pools=(),
        runner_ids=SimpleNamespace(is_fused_draft=False),
        _init_post_memory_pool_components=lambda: None,
    )
    runner.init_spec_aux_hidden_state()
    runner.configure_kv_cache_dtype()
    runner.alloc_memory_pool()
    return runner


def _build_tree(args, runner, draft):
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.mem_cache.kv_cache_builder import build_kv_cache
    from sglang.srt.speculative.base_spec_worker import BaseSpecWorker

    worker = object.__new__(TpModelWorker)
    vars(worker).update(_model_runner=runner, model_runner_list=[])
    drafts = mock.Mock(target_worker=worker, _draft_model_runners=lambda: [draft] if draft else [])
    return build_kv_cache(
        server_args=args,
        model_config=runner.model_config,
        tp_worker=worker,
        page_size=runner.page_size,
        spec_algorithm=runner.spec_algorithm,
        enable_metrics=False,
        enable_kv_cache_events=False,
        enable_hierarchical_cache=False,
        hicache_draft_plan=BaseSpecWorker._build_hicache_draft_plan(drafts),
    ).tree_cache


def _tensors_of(pools):
    """Every tensor of a cached prefix that SGLang's pools can reach, by the path to it."""
    found, seen = {}, set()

    def visit(path, value):
        if id(value) in seen or SCRATCH.search(path):
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor) and value.dtype not in ADDRESS_TYPES:
            found[path] = value
        elif isinstance(value, list | tuple | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{path}[{key}]", item)
        elif type(value).__module__.startswith("sglang.srt.mem_cache") and not _is_ring(value):
            for name in (*getattr(value, "__dict__", ()), *getattr(value, "__struct_fields__", ())):
                visit(f"{path}.{name}", getattr(value, name))

    visit("pools", pools)
    return found


def _is_ring(pool):
    """DeepSeek-V4 gathers 128 tokens of a request here, so it is empty at the end of a page."""
    return type(pool).__name__ == "CompressStatePool" and pool.ratio == 128


def _storages(tensors):
    storages = ((path, tensor.untyped_storage()) for path, tensor in reversed(tensors.items()))
    return {storage.data_ptr(): (path, storage.nbytes()) for path, storage in storages}


def assert_covered(pools, layouts):
    """Only the rows after a tensor's last whole page may be left, as no slot names them."""
    covered, page_bytes = Counter(), {}
    for buffer in (buffer for layout in layouts for buffer in layout.buffers):
        address = buffer.view.untyped_storage().data_ptr()
        covered[address] += buffer.view.numel()
        page_bytes[address] = buffer.view[0].numel()
    lacking = {
        path: f"{covered[address]} of {size} bytes"
        for address, (path, size) in _storages(_tensors_of(pools)).items()
        if size and not 0 <= size - covered[address] < page_bytes.get(address, 0)
    }
    assert not lacking, f"ucm's pools cover {dict(itertools.islice(lacking.items(), 5))}"
