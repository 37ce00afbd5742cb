"""A few recipes of each engine. `make recipes` tries them all."""

import json
import os
import re

import pytest

from tests.recipes import support_page
from tests.recipes.check import PYTHONS, try_recipes
from tests.recipes.recipe import ENGINES, Recipe, engine_module, recipes_of
from tests.recipes.runner import unintended_changes
from tests.recipes.sglang_recipes import MTP


def overriding(**config):
    return f"--json-model-override-args '{json.dumps(config)}'"


QSA = {"n_heads": 4, "kv_heads": 1, "head_dim": 128, "budget": 2048, "compress_ratio": 4}
QSA = {f"indexer_{name}": value for name, value in QSA.items()}
# Commands that no one recommends, and how the line of each goes on.
SGLANG_TRIALS = {
    Recipe("Qwen3.5-397B", "--tp 8 --page-size 32", "a page size"): "starts, with pages of 32 ",
    Recipe("Qwen3.5-397B", "--tp 8 --disable-overlap-schedule", "no overlap"): (
        "starts, with pages of 1 "
    ),
    Recipe("Qwen3.5-397B", "--tp 8 --enable-int8-mamba-checkpoint", "int8 state"): (
        "refused: --enable-int8-mamba-checkpoint"
    ),
    Recipe("Qwen3.5-397B", f"--tp 8 {overriding(text_config=QSA)}", "QSA"): "refused: .* for QSA",
    Recipe("Qwen3-235B", "--tp 8 --dcp-size 2", "DCP"): "refused: --dcp-size .* other than MLA",
    Recipe("GLM-5.2", f"--tp 8 --dcp-size 2 {MTP}", "DCP"): "refused: --dcp-size .* a draft",
    Recipe("gpt-oss-120b", overriding(layer_types=["sliding_attention"] * 36), "windows only"): (
        "refused: .* Add --disable-hybrid-swa-memory"
    ),
}


@pytest.mark.parametrize("engine", [e for e in ENGINES if engine_module(e, "recipes").RECIPES])
def test_recipes_end_as_the_support_page_says(engine):
    if not os.path.exists(PYTHONS[engine]):
        pytest.skip(f"{engine} is not installed")
    gpu, names = engine_module(engine, "recipes").QUICK
    recipes = [recipe for recipe in recipes_of(engine, gpu) if recipe.name in names]
    assert len(recipes) == len(names)
    trials = SGLANG_TRIALS if engine == "SGLang" else {}
    results = {result.name: result for result in try_recipes(engine, gpu, [*recipes, *trials])}
    documented = support_page.read_cells()
    for name in names:
        assert support_page.cell_of(results[name]) == documented[name, engine, gpu], results[name]
    for recipe, outcome in trials.items():
        assert re.search(f"{gpu}: {outcome}", str(results[recipe.name]))


def test_the_support_page_has_a_cell_for_each_recipe_and_no_other():
    cells = {(r.name, *column) for column in support_page.COLUMNS for r in recipes_of(*column)}
    assert cells == set(support_page.read_cells())


def test_only_the_differences_that_the_support_page_gives_are_allowed():
    plain = {"page_size": "1", "page_size_limit": "1", "pool.max_total_num_tokens": "640"}
    ours = dict.fromkeys(plain, "64") | {"enable_mm_embeds": "True"}
    changed = [change.split()[0] for change in unintended_changes(plain, ours, "SGLang")]
    assert changed == ["enable_mm_embeds", "page_size_limit", "pool.max_total_num_tokens"]
    assert len(unintended_changes(plain, ours, "vLLM")) == 4
    rounded = {"page_size": "64", "pool.max_total_num_tokens": "576"}
    assert unintended_changes(plain, plain | rounded, "SGLang") == []
    assert len(unintended_changes(plain | {"page_size": "64"}, plain | rounded, "SGLang")) == 1


def test_a_buffer_that_ucm_leaves_out_is_noticed():
    context = pytest.importorskip("sglang.srt.runtime_context")
    from tests.integration.sglang.pools.families import build
    from tests.recipes.sglang_launch import assert_covered

    with context.get_context().override_server_args(device="cpu"):
        model = build("minimax")
        main, index = (pool.layout for pool in model.describe().pools)
    assert_covered([model.kv.pool], [main, index])
    with pytest.raises(AssertionError, match=r"index_k_pool.k_buffer.*: '0 of 1664 bytes"):
        assert_covered([model.kv.pool], [main])
