"""The two forms of `UCM_REMOTE_URL`."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from ucm.store.options import StoreError

_FORMS = "use mooncake://HOST:PORT or file:///shared/folder"
_MOONCAKE_OPTIONS = ("protocol", "device", "metadata_server", "local_address", "metrics_port")


@dataclass(frozen=True)
class FileUrl:
    folder: Path

    def __str__(self) -> str:
        return self.folder.as_uri()


@dataclass(frozen=True)
class MooncakeUrl:
    """A Mooncake master. Printed without its options, which may hold a password."""

    host: str
    port: int
    protocol: str = "tcp"
    device: str = ""
    metadata_server: str = "P2PHANDSHAKE"
    local_address: str = ""
    metrics_port: int | None = None

    @property
    def master(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"mooncake://{self.master}"


RemoteUrl = FileUrl | MooncakeUrl


def parse_url(text: str) -> RemoteUrl:
    """Checks the spelling only: neither the network nor the folder is touched."""
    try:
        parts = urlsplit(text)
        if parts.scheme == "file":
            return _file_url(parts)
        if parts.scheme == "mooncake":
            return _mooncake_url(parts)
        raise ValueError(_FORMS)
    except ValueError as error:
        raise StoreError(f"UCM_REMOTE_URL {text.partition('?')[0]!r}: {error}") from None


def require_client(url: RemoteUrl) -> None:
    """Raises StoreError if the package that speaks to `url` is not installed."""
    if isinstance(url, MooncakeUrl) and importlib.util.find_spec("mooncake") is None:
        raise StoreError(
            f"UCM_REMOTE_URL is {url}, but Mooncake's client is not installed: run "
            "`pip install '.[mooncake]'` in a clone of ucm, or on a machine without CUDA "
            "`pip install mooncake-transfer-engine-non-cuda`"
        )


def _file_url(parts: SplitResult) -> FileUrl:
    path = unquote(parts.path)
    if parts.netloc not in ("", "localhost") or not path.startswith("/") or "\0" in path:
        raise ValueError("give the mounted folder after three slashes, as in file:///shared/folder")
    if parts.query or parts.fragment:
        raise ValueError("file:// takes no options; write ? as %3F and # as %23 in a folder's name")
    return FileUrl(Path(path))


def _mooncake_url(parts: SplitResult) -> MooncakeUrl:
    if not parts.hostname or not parts.port or parts.path.strip("/") or "@" in parts.netloc:
        raise ValueError("give the master's address alone, as in mooncake://10.0.0.1:50051")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    for name, value in options.items():
        if name not in _MOONCAKE_OPTIONS:
            raise ValueError(f"unknown option {name!r}; there are {', '.join(_MOONCAKE_OPTIONS)}")
        if not value:
            raise ValueError(f"the option {name} needs a value")
    port = options.pop("metrics_port", None)
    if port is not None and not (port.isdecimal() and 0 < int(port) < 1 << 16):
        raise ValueError(f"metrics_port must be a port number, not {port!r}")
    return MooncakeUrl(
        parts.hostname, parts.port, metrics_port=int(port) if port else None, **options
    )
