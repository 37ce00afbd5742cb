"""`make recipes`: tries the engines' recommended launch commands on pretended GPUs.

It prints a line for each recipe, engine and GPU, and exits 1 if any differs from docs/support.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

from tests.recipes import support_page
from tests.recipes.recipe import Result, recipes_of
from tests.support import processes
from tests.support.models import ROOT
from tests.support.vllm_server import VLLM

PYTHONS = {"SGLang": sys.executable, "vLLM": VLLM.python}
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


def try_recipes(engine, gpu, recipes):
    """Yields a `Result` for each of these recipes, as it comes."""
    read_end, write_end = os.pipe()
    command = [PYTHONS[engine], "-m", "tests.recipes.runner", str(write_end), engine, gpu]
    command += map(json.dumps, recipes)
    env = processes.base_environment(None) | OFFLINE
    left = [recipe.name for recipe in recipes]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {"cwd": ROOT, "env": env, "stdout": log, "stderr": log, "pass_fds": [write_end]}
        with subprocess.Popen(command, **options), open(read_end) as results:
            os.close(write_end)
            for line in results:
                result = Result(*json.loads(line))
                left.remove(result.name)
                yield result
        log.seek(0)
        reason = "it was not tried. The engine's output ends:\n" + log.read()[-3000:]
    yield from (Result(name, engine, gpu, "failed", reason) for name in left)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="try only the lines that contain all these words")
    parser.add_argument("--write", action="store_true", help="put the results in the support page")
    arguments = parser.parse_args()

    def is_chosen(*key):
        return all(word.lower() in " ".join(key).lower() for word in arguments.words)

    documented = support_page.read_cells()
    others = {key: cell for key, cell in documented.items() if not is_chosen(*key)}
    found = {}
    for engine, gpu in support_page.COLUMNS:
        chosen = [each for each in recipes_of(engine, gpu) if is_chosen(each.name, engine, gpu)]
        for result in try_recipes(engine, gpu, chosen) if chosen else ():
            print(result, flush=True)
            found[result.name, engine, gpu] = support_page.cell_of(result)
    if not found:
        parser.error("no recipe has all these words")
    if "failed" in found.values():
        return 1
    cells = others | found
    if arguments.write:
        support_page.write_cells(cells)
        return 0
    for key in sorted(cells | documented):
        if (says := documented.get(key)) != cells.get(key):
            print(f"{', '.join(key)}: the support page says {says or 'nothing'}", file=sys.stderr)
    return int(cells != documented)


if __name__ == "__main__":
    sys.exit(main())
