"""The fleet's secret, and the keys that come from it."""

from __future__ import annotations

import hmac
import secrets

NO_SECRET = "none"
MIN_SECRET_CHARS = 32


def new_secret() -> str:
    return secrets.token_hex(32)


def checked_secret(secret: str) -> str:
    """Raises ValueError, which never quotes the secret."""
    if secret.lower() == NO_SECRET:
        return NO_SECRET
    if len(secret) < MIN_SECRET_CHARS:
        raise ValueError(f"expected {MIN_SECRET_CHARS} characters or more; `ucm secret` makes one")
    return secret


def derive(secret: str | None, purpose: str) -> bytes | None:
    """A key of 32 bytes that tells nothing of those for other purposes. None without a secret."""
    if secret is None or secret == NO_SECRET:
        return None
    return hmac.digest(secret.encode(), f"ucm {purpose}".encode(), "sha256")
