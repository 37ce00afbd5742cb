"""Tries recipes under one engine on one pretended GPU, and writes each result as a line of JSON.

    python -m tests.recipes.runner RESULT_FD ENGINE GPU RECIPE_AS_JSON...

The engine is imported once, and each launch runs in a fork, because both engines keep their
configuration in global variables.
"""

import faulthandler
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

from tests.recipes import models, support_page
from tests.recipes.recipe import Launch, Recipe, Refused, Result, engine_module

LAUNCH_LIMIT_S = 600


class Failed(Exception):
    pass


def main(result_fd, engine, gpu, *recipes):
    launcher = engine_module(engine, "launch")
    launcher.prepare(gpu)
    with open(int(result_fd), "w") as results:
        for recipe in (Recipe(*json.loads(text)) for text in recipes):
            result = Result(recipe.name, engine, gpu, *try_recipe(engine, launcher, recipe))
            print(json.dumps(result), file=results, flush=True)


def try_recipe(engine, launcher, recipe):
    """The verdict and its detail."""
    with tempfile.TemporaryDirectory(prefix="ucm-recipe-", dir="/dev/shm") as temporary:
        folder = models.write(models.MODELS[recipe.model], Path(temporary, "model"))
        variables = {"UCM_HOST_PATH": f"{temporary}/ram", "UCM_DISK_SIZE": "0"}
        variables |= recipe.variables or {}
        try:
            ours = launch_in_fork(launcher, recipe, folder, variables | {"ENABLE_UCM_PATCH": "1"})
            plain = launch_in_fork(launcher, recipe, folder, variables)
        except Refused as error:
            return "refused", str(error)
        except Failed as error:
            return "failed", str(error)
    if changes := unintended_changes(plain.facts, ours.facts, engine):
        return "failed", "ucm changes " + "; ".join(changes)
    return "starts", str(ours.page_tokens)


def unintended_changes(plain, ours, engine):
    """An intended difference covers the fact of that name, and those named `NAME.anything`."""
    intended = tuple(f"{name}." for name in support_page.intended_differences(engine))
    return [
        f"{name} from {plain.get(name)} to {ours.get(name)}"
        for name in sorted(plain | ours)
        if plain.get(name) != ours.get(name)
        and not (f"{name}.".startswith(intended) or is_rounded(name, plain, ours))
    ]


def is_rounded(name, plain, ours):
    """SGLang cuts a pool to whole pages, and then again the window pool that is a share of it."""
    if not name.endswith("_num_tokens") or plain.get("page_size") == ours.get("page_size"):
        return False
    return 0 < int(plain[name]) - int(ours[name]) < 2 * int(ours["page_size"])


def launch_in_fork(launcher, recipe, folder, variables):
    read_end, write_end = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.environ.update(variables)
            faulthandler.dump_traceback_later(LAUNCH_LIMIT_S, exit=True)
            with open(write_end, "w") as pipe:
                json.dump(report_of(launcher, recipe, folder), pipe)
        finally:
            os._exit(0)
    os.close(write_end)
    with open(read_end) as pipe:
        kind, content = json.loads(pipe.read() or '["failed", "the launch died or hung"]')
    os.waitpid(pid, 0)
    if kind == "launched":
        return Launch(*content)
    side = "with" if "ENABLE_UCM_PATCH" in variables else "even without"
    raise Refused(content) if kind == "refused" else Failed(f"{side} ucm, {content}")


def report_of(launcher, recipe, folder):
    try:
        return "launched", launcher.launch(recipe, folder)
    except Refused as error:
        return "refused", str(error)
    except BaseException:
        return "failed", traceback.format_exc(limit=-6)


if __name__ == "__main__":
    main(*sys.argv[1:])
