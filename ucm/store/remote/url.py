"""Finds the backend that `UCM_REMOTE_URL` names by its scheme, and hides the URL's passwords."""

from __future__ import annotations

import re
from importlib.metadata import entry_points
from urllib.parse import urlsplit

from ucm.store.options import StoreError
from ucm.store.remote.backends.base import RemoteUrl
from ucm.store.remote.backends.file import FileUrl
from ucm.store.remote.backends.mooncake import MooncakeUrl
from ucm.store.remote.backends.redis import RedisUrl
from ucm.store.remote.backends.s3 import S3Url

ENTRY_POINTS = "ucm.remote"
SCHEMES: dict[str, type[RemoteUrl]] = {
    "mooncake": MooncakeUrl,
    "file": FileUrl,
    "s3": S3Url,
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys"), RedisUrl),
}
_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")
_ADDRESS = re.compile(r"((\[[0-9a-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?)?(/[^?#=]*)?")
# Here an @ is known not to end a password: in a path, and in the one option that may hold a URL.
_HAS_NO_USER = re.compile(r"file:///|mooncake://[\w.-]+:\d+/?\?([^@]*&)?metadata_server=\w+://")


def parse_url(text: str) -> RemoteUrl:
    """Checks the spelling only: neither the network nor the folder is touched."""
    try:
        try:
            url = urlsplit(text)
        except ValueError:  # its own message may quote a password
            raise ValueError("it is not a URL; write [ as %5B and ] as %5D in a password") from None
        return _kind(url.scheme).parse(url)
    except ValueError as error:
        shown = without_passwords(text).removesuffix("?...")
        raise StoreError(f"UCM_REMOTE_URL {shown!r}: {error}") from None


def _kind(scheme: str) -> type[RemoteUrl]:
    if scheme in SCHEMES:
        return SCHEMES[scheme]
    installed = entry_points(group=ENTRY_POINTS)
    if scheme not in installed.names:
        examples = dict.fromkeys(kind.example for kind in SCHEMES.values())
        others = (f"{name}://" for name in sorted(installed.names))
        raise ValueError("use " + " or ".join([*examples, *others]))
    point = installed[scheme]
    try:
        kind = point.load()
    except Exception as error:
        raise ValueError(f"its backend {point.value} cannot be loaded: {error!r}") from None
    if not (isinstance(kind, type) and issubclass(kind, RemoteUrl)):
        raise ValueError(f"its backend {point.value} is not a subclass of RemoteUrl")
    return kind


def without_passwords(text: str) -> str:
    """Hides all of a URL but its scheme, host, port and path. Other text keeps what looks harmless.

    A password that was typed without escapes may hold any character, so all up to the last @ goes.
    """
    if not (scheme := _SCHEME.match(text)):
        text = re.sub(r"(?is)(password=).*", r"\1...", text)
        return re.sub(r"(?s)\A[^:]*:.*@", "...@", text)
    shown, rest = scheme[0], text[scheme.end() :]
    if "@" in rest and not _HAS_NO_USER.match(text):
        before, _, rest = rest.rpartition("@")
        if "?" in before:  # what follows may be the rest of an option's value
            return f"{shown}..."
        shown += "...@"
    address, question, _options = rest.partition("?")
    is_plain = _ADDRESS.fullmatch(address) or text.startswith("file:///")
    return shown + (address + (question and "?...") if is_plain else "...")
