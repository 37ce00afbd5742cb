"""Hashes files in the background, and combines the hashes into an ingredient such as `weights`."""

import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ucm.identity import memo
from ucm.identity.namespace import digest, is_private, private_value
from ucm.identity.stamps import Stamp
from ucm.store.folders import Folder

# Reads are large, because after each one this thread competes with the model loader for the GIL.
_READ_BYTES = 16 << 20
_POLL_S = 0.02
# Ranks share out the pieces of a file. After this long without progress, a rank assumes that the
# others are stuck and hashes their pieces itself.
PATIENCE_S = 30.0


class Unnamed(Exception):
    """ucm cannot tell from files which weights the engine loaded. The message says why."""


class Fingerprint:
    """Create it before the engine reads the files, and call `confirm` once it has.

    `files` maps a name to each path. The names enter the digest, so they must be the same in
    every copy of the checkpoint. If the engine has already read the files, pass a time before it
    began as `since_ns`: the files and `folders` must not have changed since then.
    """

    def __init__(
        self,
        files: Mapping[str, Path],
        memo_folder: Folder | None,
        *,
        since_ns: int | None = None,
        folders: Iterable[Path] = (),
    ) -> None:
        self.hashed_bytes = 0  # Pieces that were found in the memo do not count.
        self._files = dict(sorted(files.items()))
        self._memo_folder = memo_folder
        self._stamps: dict[str, Stamp] = {}
        self._pieces: dict[str, list[bytes | None]] = {}
        self._digest = ""
        self._problem = ""
        self._finished = threading.Event()
        try:
            self._stamps = {name: Stamp.of(path) for name, path in self._files.items()}
            self._stamped_s = time.monotonic()
            if since_ns is not None:
                self._require_older(since_ns, folders)
        except (OSError, Unnamed) as error:
            self._problem = str(error)
            self._finished.set()
            return
        # A second write within one tick of the file system's clock leaves the stamp unchanged.
        # So the engine must not read a file that was just written until that tick has passed.
        now_ns = time.time_ns()
        self._outwait(stamp for stamp in self._stamps.values() if stamp.may_be_newer_than(now_ns))
        threading.Thread(target=self._run, name="ucm-fingerprint", daemon=True).start()

    def confirm(self) -> None:
        """Makes `result` raise if any file has been changed or replaced."""
        try:
            for name, stamp in self._stamps.items():
                self._require_same(self._files[name], name, stamp)
        except (OSError, Unnamed) as error:
            self._problem = self._problem or str(error)

    def wait(self, timeout_s: float) -> bool:
        return bool(self._problem) or self._finished.wait(max(timeout_s, 0))

    def result(self) -> str:
        """Valid once `wait` has returned True. Raises `Unnamed`."""
        if self._problem:
            raise Unnamed(self._problem)
        assert self._digest, "the fingerprint is not finished"
        return self._digest

    def _require_older(self, since_ns: int, folders: Iterable[Path]) -> None:
        paths = [path.absolute() for path in self._files.values()]
        links = {step for path in paths for step in (path, *path.parents) if step.is_symlink()}
        stamps = [(link, Stamp.of(link, follow_symlinks=False)) for link in links]
        stamps += [(folder, Stamp.of(folder)) for folder in folders]
        stamps += zip(paths, self._stamps.values(), strict=True)
        for path, stamp in stamps:
            if stamp.may_be_newer_than(since_ns):
                raise Unnamed(f"{path} changed after the server started")

    def _require_same(self, file: Path | int, name: str, stamp: Stamp) -> None:
        if Stamp.of(file) != stamp:
            raise Unnamed(f"{self._files[name]} changed during loading")

    def _outwait(self, stamps: Iterable[Stamp]) -> None:
        """Returns once any further write to these files is sure to change their stamps."""
        tick_s = max((stamp.tick_ns for stamp in stamps), default=0) / 1e9
        time.sleep(max(self._stamped_s + tick_s - time.monotonic(), 0))

    def _run(self) -> None:
        try:
            self._digest = self._compute()
        except Exception as error:  # Any error must reach those who wait for the result.
            self._problem = self._problem or str(error) or type(error).__name__
        self._finished.set()

    def _compute(self) -> str:
        for name, stamp in self._stamps.items():
            self._pieces[name] = [None] * -(-stamp.size // memo.PIECE_BYTES)
        progress_s = time.monotonic()
        while missing := [name for name, pieces in self._pieces.items() if None in pieces]:
            impatient = time.monotonic() - progress_s > PATIENCE_S
            if sum(self._advance(name, impatient) for name in missing):
                progress_s = time.monotonic()
            else:
                time.sleep(_POLL_S)
        if self.hashed_bytes and self._memo_folder is not None:
            memo.prune(self._memo_folder)
        return digest(
            {name: b"".join(filter(None, pieces)).hex() for name, pieces in self._pieces.items()}
        )

    def _advance(self, name: str, impatient: bool) -> int:
        """Fills in the pieces of one file that nobody else is working on, and counts them."""
        pieces, filled = self._pieces[name], 0
        with memo.MemoFile(self._memo_folder, self._stamps[name]) as entry:
            for piece in [number for number, known in enumerate(pieces) if known is None]:
                found = entry.recall(piece)
                if found is None and (entry.claim(piece) or impatient):
                    # The last holder may have finished between the recall and the claim.
                    found = entry.recall(piece) or self._hash(name, piece)
                    entry.remember(piece, found)
                pieces[piece] = found
                filled += found is not None
        return filled

    def _hash(self, name: str, piece: int) -> bytes:
        if self._problem:
            raise Unnamed(self._problem)
        stamp = self._stamps[name]
        # Wait even if the file looks old, because a file server's clock may be behind ours.
        self._outwait([stamp])
        offset = piece * memo.PIECE_BYTES
        end = min(offset + memo.PIECE_BYTES, stamp.size)
        buffer = memoryview(bytearray(min(_READ_BYTES, end - offset)))
        hasher = xxhash.xxh3_128()
        with open(self._files[name], "rb", buffering=0) as file:
            while offset < end:
                count = os.preadv(file.fileno(), [buffer[: end - offset]], offset)
                if count == 0:
                    raise Unnamed(f"{self._files[name]} was truncated during loading")
                hasher.update(buffer[:count])
                offset += count
                self.hashed_bytes += count
            self._require_same(file.fileno(), name, stamp)
        return hasher.digest()


@dataclass(frozen=True)
class Evidence:
    """The value is a digest of the items, in order.

    If any item is `Unnamed`, the value is `fallback`. Without a fallback it is random, which makes
    the namespace private.
    """

    items: Sequence["Item"]
    fallback: str | None = None  # The version that the user gave in UCM_WEIGHT_VERSION.

    def wait(self, timeout_s: float) -> bool:
        if any(isinstance(item, Unnamed) for item in self.items):
            return True
        deadline_s = time.monotonic() + timeout_s
        return all(item.wait(deadline_s - time.monotonic()) for item in self._unfinished())

    def confirm(self) -> None:
        """Checks that no file has changed. Call it once the engine has read them."""
        for item in self.items:
            if isinstance(item, Fingerprint):
                item.confirm()

    def result(self) -> str:
        """Valid once `wait` has returned True. Raises `Unnamed`."""
        try:
            return self._digest()
        except Unnamed:
            if self.fallback:
                return self.fallback
            raise

    def value(self) -> tuple[str, str]:
        """Returns (value, ""), or a private value and the reason why the items gave none."""
        try:
            return self.result(), ""
        except Unnamed as error:
            return private_value(), str(error)

    def _digest(self) -> str:
        for item in self.items:
            if isinstance(item, Unnamed):
                raise Unnamed(str(item))
        values = [
            item.result() if isinstance(item, Fingerprint | Evidence) else str(item)
            for item in self.items
        ]
        if len(values) == 1:
            return values[0]
        if any(map(is_private, values)):
            raise Unnamed("the weights from before the update had no fingerprint")
        return digest(values)

    def _unfinished(self) -> list["Fingerprint | Evidence"]:
        return [item for item in self.items if isinstance(item, Fingerprint | Evidence)]


Item = str | Fingerprint | Evidence | Unnamed


def vouched(version: str) -> str:
    """The value of weights that the user identifies by a version instead of by their files."""
    return f"version:{version}"
