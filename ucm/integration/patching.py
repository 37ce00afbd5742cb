"""Tools for patching an engine.

An integration lists what it wraps or relies on in one table of `Patch` rows. `missing` checks the
installed engine against that table, and `install` applies it.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

Original = Callable[..., Any]
Hook = Callable[..., Any]  # It takes the original function, and then that function's arguments.

_MARK = "_ucm_patch"


class Patch(NamedTuple):
    """One name of an engine, such as `Patch("engine.core:Core.step", "self batch", hook)`.

    `parameters` are the leading ones that ucm relies on. With None, `target` may be any attribute,
    also one that only instances have. A `hook` may be given as "module:function", so that the table
    can be read before that module can be imported. A row without a hook is only checked. If it
    `is_whole`, ucm passes no other arguments, so the engine must require none.
    """

    target: str
    parameters: str | None = None
    hook: Hook | str | None = None
    is_whole: bool = False


def find(path: str) -> Any:
    """The object at "module:name.name", or None."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def missing(table: Iterable[Patch]) -> list[str]:
    """The targets that the engine lacks or has changed, without their modules."""
    names = (patch.target.partition(":")[2] for patch in table if not _is_there(patch))
    return list(dict.fromkeys(names))


def install(table: Iterable[Patch], on: type | None = None) -> None:
    """Idempotent. Of two hooks on one target, the later row's runs first.

    `on` replaces the targets' class, where that is an interface which `on` implements.
    """
    for target, _, hook, _ in table:
        if hook is not None:
            owner, name = _split(target)
            wrap(on or owner, name, pkgutil.resolve_name(hook) if isinstance(hook, str) else hook)


def _split(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return find(f"{module}:{owner}"), name


def _is_there(patch: Patch) -> bool:
    owner, name = _split(patch.target)
    if owner is None:
        return False
    if patch.parameters is None:
        classes = getattr(owner, "__mro__", ())[:-1]
        return hasattr(owner, name) or any(_instances_have(each, name) for each in classes)
    if not callable(function := getattr(owner, name, None)):
        return False
    first, found = patch.parameters.split(), inspect.signature(function).parameters
    requires_more = any(
        each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        for each in list(found.values())[len(first) :]
    )
    return list(found)[: len(first)] == first and not (patch.is_whole and requires_more)


def _instances_have(owner: type, name: str) -> bool:
    """Such an attribute shows in its class only as a field, or in the code of the methods."""
    methods = (inspect.unwrap(each) for each in vars(owner).values() if inspect.isfunction(each))
    is_field = name in inspect.get_annotations(owner)
    return is_field or any(name in method.__code__.co_names for method in methods)


def wrap(owner: Any, name: str, around: Hook) -> None:
    """Replace `owner.name` with a call of `around(original, ...)`, unless that is done already."""
    if is_wrapped(owner, name, around):
        return
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    # functools.wraps copies attributes, so the marks survive later wrapping by others.
    setattr(patched, _MARK, (*getattr(original, _MARK, ()), around))
    setattr(owner, name, patched)
    if not is_wrapped(owner, name, around):
        raise RuntimeError(f"the patch of {owner.__name__}.{name} did not take")


def is_wrapped(owner: Any, name: str, around: Hook) -> bool:
    return around in getattr(getattr(owner, name), _MARK, ())


def when_imported(name: str, action: Callable[[], None], only_if: Callable[[], bool]) -> None:
    """Run `action` once module `name` has been executed, without importing it.

    A module that is half-way through its import cannot be waited for, and is left alone.
    """
    if not only_if():
        return
    module = sys.modules.get(name)
    if module is None:
        sys.meta_path.insert(0, _Watcher(name, action))
    elif not getattr(module.__spec__, "_initializing", False):
        action()


class _Watcher:
    """An import finder that serves one module once, through the finders behind it."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[[ModuleType], None], module: ModuleType) -> None:
        original(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()
