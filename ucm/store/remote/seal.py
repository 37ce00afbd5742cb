"""Disguises the names of remote objects, and encrypts and authenticates their bytes.

An object is a head and then cells. Each object has a key of its own, which HKDF derives from the
fleet's secret, the object's name and its head. The head holds 128 random bits and the time of
birth. A cell is AES-256-GCM under that key, with its number as the nonce. So no nonce repeats under
a key however many objects there are, and any cell can be read without the others.

With `UCM_SECRET=none` the layout is the same, but a cell is its plain bytes and a tag of zeros.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from ucm.store.labels import UNKNOWN_TENANT
from ucm.store.options import StoreError
from ucm.store.remote.names import UNKNOWN_OWNER, Owner, with_released
from ucm.store.secret import NO_SECRET, checked_secret, derive

TAG_BYTES = 16
_HEAD = struct.Struct("<4sHB?16sq")
HEAD_BYTES = _HEAD.size
_MAGIC = b"UCM\x03"
# The last digits of a name's KEY. They tell these objects from those of the earlier releases.
SEALED_MARK, PLAIN_MARK = "5ea1ed03", "91a12003"


class Head(NamedTuple):
    magic: bytes
    listed_pages: int  # in the first cell, if it is a pack
    parts: int
    is_ownerless: bool
    salt: bytes
    birth: int


class Cipher:
    """The cells of one object. Raises ValueError if `head` is none."""

    def __init__(self, key: bytes | None, name: str, head: bytes) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

        if len(head) != HEAD_BYTES or not head.startswith(_MAGIC):
            raise ValueError("it is no object of this format")
        self.head_bytes = head
        self.head = Head._make(_HEAD.unpack(head))
        self._forgery = InvalidTag
        # A backend may answer with the object of no known tenant, which has the shorter name.
        bound = head + (with_released(name)[-1] if self.head.is_ownerless else name).encode()
        self._gcm = AESGCM(HKDFExpand(SHA256(), 32, bound).derive(key)) if key else None

    def seal(self, number: int, plain: bytes | memoryview, cell: memoryview) -> None:
        if self._gcm:
            self._gcm.encrypt_into(number.to_bytes(12), plain, None, cell)
        else:
            cell[:-TAG_BYTES], cell[-TAG_BYTES:] = plain, bytes(TAG_BYTES)

    def open(self, number: int, cell: memoryview, plain: memoryview) -> bool:
        """A cell that is not authentic leaves only zeros in `plain`."""
        if len(cell) != len(plain) + TAG_BYTES:
            return False
        try:
            if self._gcm:
                self._gcm.decrypt_into(number.to_bytes(12), cell, None, plain)
            else:
                plain[:] = cell[:-TAG_BYTES]
        except self._forgery:
            plain[:] = bytes(len(plain))
            return False
        return True


class Seal:
    """Raises StoreError unless `secret` is one, or "none"."""

    def __init__(self, secret: str | None) -> None:
        if secret is None:
            raise StoreError(
                "a remote tier needs the fleet's secret. Make one with `ucm secret`, and give it "
                "to every host in UCM_SECRET or UCM_SECRET_FILE. Or set UCM_SECRET=none for plain "
                "pages, which all who can reach the remote can read and forge"
            )
        try:
            secret = checked_secret(secret)
        except ValueError as error:
            raise StoreError(f"UCM_SECRET: {error}") from None
        self.is_plain = secret == NO_SECRET
        self._name_key = derive(secret, "remote names") or b""
        self._key = derive(secret, "remote objects")
        self.fleet = self.digest("fleet", 4).hex()

    def digest(self, text: str, size_bytes: int) -> bytes:
        return hashlib.blake2b(text.encode(), digest_size=size_bytes, key=self._name_key).digest()

    def disguised(self, owner: Owner) -> Owner:
        tag, tenant = owner
        if tag is not None and not self.is_plain:
            tag = int.from_bytes(self.digest(f"tag {tag}", 4))
        if tenant not in (None, UNKNOWN_TENANT) and not self.is_plain:
            tenant = int.from_bytes(self.digest(f"tenant {tenant}", 6)) or 1
        return Owner(tag, tenant)

    def names(self, owner: Owner, ids: Iterable[str], parts: range) -> list[str]:
        mark = PLAIN_MARK if self.is_plain else SEALED_MARK
        keys = (self.digest(page, 12).hex() + mark for page in ids)
        return self.disguised(owner).names(keys, parts)

    def begin(self, name: str, birth: int, listed_pages: int = 0, parts: int = 1) -> Cipher:
        is_ownerless = Owner.of(name) == UNKNOWN_OWNER
        head = _HEAD.pack(_MAGIC, listed_pages, parts, is_ownerless, os.urandom(16), birth)
        return Cipher(self._key, name, head)

    def resume(self, name: str, data: bytes | memoryview) -> Cipher | None:
        """For an object that begins with `data`. None if it has no head."""
        try:
            return Cipher(self._key, name, bytes(data[:HEAD_BYTES]))
        except ValueError:
            return None

    def wrap(self, name: str, birth: int, plain: bytes | memoryview, whole: memoryview) -> None:
        """Makes an object of one cell."""
        cipher = self.begin(name, birth)
        whole[:HEAD_BYTES] = cipher.head_bytes
        cipher.seal(0, plain, whole[HEAD_BYTES:])
