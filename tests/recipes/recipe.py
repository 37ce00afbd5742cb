"""A recipe is the launch command that an engine's makers recommend for a model.

Each engine has two modules here, such as `sglang_recipes` and `sglang_launch`. The first has the
list `RECIPES`, and imports no engine. The second runs in the engine's environment, and has:

    prepare(gpu)
        Calls `pretend.pretend`, then imports everything that `launch` needs. It runs once.
    launch(recipe, folder) -> Launch
        Lets the engine resolve the command and plan its cache, with the model's `config.json` in
        `folder`. It runs in a fork, once with ENABLE_UCM_PATCH=1 and once without, and loads ucm's
        plugin as the engine would. It raises `Refused` if ucm refuses before the weights would
        load. Any other exception, such as a failed assertion about ucm's pools, fails the recipe.
"""

import importlib
from typing import NamedTuple

ENGINES = ("SGLang", "vLLM")
GPU_NAMES = ("H200", "B200")


class Recipe(NamedTuple):
    """`model` is a key of `MODELS`. `variant` tells it from that model's other recipes."""

    model: str
    flags: str
    variant: str = ""
    gpus: tuple[str, ...] = GPU_NAMES
    variables: dict[str, str] | None = None

    @property
    def name(self):
        return f"{self.model} with {self.variant}" if self.variant else self.model


class Launch(NamedTuple):
    """`facts` are the engine's whole resolved configuration and the size of its pool, by name."""

    facts: dict[str, str]
    page_tokens: int = 0  # of ucm's pages


class Refused(Exception):
    """Its text is ucm's reason."""


class Result(NamedTuple):
    """`verdict` is "starts", "refused" or "failed". `detail` is the page size, or the reason."""

    name: str
    engine: str
    gpu: str
    verdict: str
    detail: str

    def __str__(self):
        outcome = f"{self.verdict}: {self.detail}"
        if self.verdict == "starts":
            outcome = f"starts, with pages of {self.detail} tokens"
        return f"{self.name}, {self.engine}, {self.gpu}: {outcome}"


def engine_module(engine, kind):
    return importlib.import_module(f"tests.recipes.{engine.lower()}_{kind}")


def recipes_of(engine, gpu):
    return [recipe for recipe in engine_module(engine, "recipes").RECIPES if gpu in recipe.gpus]
