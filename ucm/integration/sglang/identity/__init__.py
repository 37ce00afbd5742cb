"""Names the KV that this engine computes, so that stale or foreign pages never hit."""

from ucm.integration.sglang.identity.hooks import IdentityError, install_hooks
from ucm.integration.sglang.identity.identity import Identity
from ucm.integration.sglang.identity.namespace import Namespace

__all__ = ["Identity", "IdentityError", "Namespace", "install_hooks"]
