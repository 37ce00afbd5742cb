"""A page cache in host RAM, on SSD and on other machines, shared by all processes on a host.

It knows bytes and keys, and imports neither torch nor an engine. docs/python-api.md has the public
names. A page's way leads through `store`, `pages` and `fetch`. The other modules open the tiers,
look after them, and serve the commands.
"""

import pkgutil

# Inside a checkout, the C++ module may exist only in the installed copy of this package.
__path__ = pkgutil.extend_path(__path__, __name__)

from ucm.store._core import Charge, PinBudget, now
from ucm.store.fetch import Leg, Query, Staging
from ucm.store.labels import Label
from ucm.store.namespaces import NamespaceInfo
from ucm.store.options import PageFormat, StoreError, StoreOptions
from ucm.store.pages import Hit, Need, Reservation, Shelf
from ucm.store.store import Store
from ucm.store.tiers import Outcome, Tier, TierCounts, TierStats

__all__ = [
    "Charge",
    "Hit",
    "Label",
    "Leg",
    "NamespaceInfo",
    "Need",
    "Outcome",
    "PageFormat",
    "PinBudget",
    "Query",
    "Reservation",
    "Shelf",
    "Staging",
    "Store",
    "StoreError",
    "StoreOptions",
    "Tier",
    "TierCounts",
    "TierStats",
    "now",
]
