"""A page cache in host RAM, on SSD and on other machines, shared by all processes on a host.

It knows bytes and keys, and imports neither torch nor SGLang. See docs/store-api.md.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from ucm.store.options import PageFormat, StoreError, StoreOptions
from ucm.store.stats import Tier, TierCounts, TierStats

if TYPE_CHECKING:
    from ucm.store.namespaces import NamespaceInfo
    from ucm.store.prefix import Hit, Need
    from ucm.store.shelf import Reservation, Shelf
    from ucm.store.staging import Staging
    from ucm.store.store import Store

__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Hit",
    "NamespaceInfo",
    "Need",
    "PageFormat",
    "Reservation",
    "Shelf",
    "Staging",
    "Store",
    "StoreError",
    "StoreOptions",
    "Tier",
    "TierCounts",
    "TierStats",
]

# Loaded on first use: the settings need this package, but not NumPy or the native core.
_HOMES = {
    "Hit": "prefix",
    "NamespaceInfo": "namespaces",
    "Need": "prefix",
    "Reservation": "shelf",
    "Shelf": "shelf",
    "Staging": "staging",
    "Store": "store",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
