"""The probe's table against the source that it speaks for. This needs no vLLM."""

import ast
import collections
import concurrent.futures
import pathlib
import queue
import re
import sys
import threading

import pydantic
import torch

from tests.support.models import ROOT
from ucm.integration.vllm import probe

PACKAGE = ROOT / "ucm" / "integration" / "vllm"
# compat.py is for older releases, which are not probed.
SOURCES = [path for path in PACKAGE.glob("*.py") if path.stem not in ("compat", "probe")]
TYPES = (
    *(
        str,
        bytes,
        list,
        set,
        dict,
        range,
        type,
        re.Pattern,
        pathlib.Path,
        concurrent.futures.Future,
    ),
    *(collections.OrderedDict, collections.Counter, collections.deque),
    *(collections.namedtuple("Row", ""), queue.Queue, threading.Event),
    *(torch.Tensor, torch.dtype, torch.nn.Module, pydantic.BaseModel),
)
# Of transformers, and of the one model whose layers ucm knows by name.
OF_OTHERS = {"to_dict", "indexer", "index_cache"}


def nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def names_of_ucm():
    for node in nodes(path for path in (ROOT / "ucm").rglob("*.py*") if path.suffix != ".pyc"):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name
        for line in node.body if isinstance(node, ast.ClassDef | ast.Module) else ():
            match line:
                case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign([ast.Name(id=name)]):
                    yield name


def attributes(used):
    """Those of anything but a module of Python or torch."""
    modules = {*sys.stdlib_module_names, "torch"} - {"queue", "resource", "trace"}  # variables
    for node in used:
        if isinstance(node, ast.Attribute) and ast.unparse(node).split(".")[0] not in modules:
            yield node.attr


def unprobed(used):
    probed = {name for row in probe.ROWS for name in re.split("[:.]", row.target)}
    known = {*names_of_ucm(), *OF_OTHERS, *(name for each in TYPES for name in dir(each))}
    wrapped = {
        node.args[1].value
        for node in used
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "wrap"
    }
    foreign = {name for name in attributes(used) if not name.startswith("ucm_")} - known
    return sorted((foreign | wrapped) - probed)


def test_the_probe_has_every_name_of_vllm_that_ucm_uses():
    assert unprobed(nodes(SOURCES)) == [], "add these to ucm/integration/vllm/probe.py"


def test_a_name_that_the_probe_lacks_is_noticed():
    source = "wrap(Engine, 'step', hook); request.new_field.strip(); math.lcm(request.num_tokens)"
    assert unprobed(list(ast.walk(ast.parse(source)))) == ["new_field", "step"]
