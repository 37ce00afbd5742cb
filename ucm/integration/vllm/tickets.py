"""What the scheduler's side knows of one request."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ucm.cache.wishes import Wishes
from ucm.integration.vllm.adapters import Adapter
from ucm.store import Label


@dataclass(slots=True, eq=False)
class Ticket:
    """`request` is vLLM's. A page's key ends in the last of the block hashes that it spans."""

    request: Any
    adapter: Adapter
    wishes: Wishes
    hashes_a_page: int
    prompt_pages: int
    may_load: bool
    is_reported: bool = False

    # While it waits:
    device_tokens: int = 0
    staged_from: int | None = None  # the first page that staging has looked for
    batches_at_arrival: int | None = None  # None once staging has had a second look
    are_tails_staged: bool = False

    # While it runs:
    restored_pages: int = 0  # from the device and from ucm
    offered_pages: int | None = None  # None until its first step

    _keys: list[bytes] = field(default_factory=list)

    def label(self, pages: int) -> Label:
        """For pages that end after the first `pages`. `keep_s` holds only for the prompt."""
        label = self.wishes.label
        return label if pages <= self.prompt_pages else replace(label, keep_s=0.0)

    def keys(self) -> list[Any]:
        """One for each page whose tokens are all known. It is empty if none may be cached."""
        if not self.adapter.is_named:
            return []
        step, adapter = self.hashes_a_page, self.adapter.key
        hashes = self.request.block_hashes[(len(self._keys) + 1) * step - 1 :: step]
        self._keys += [adapter + each for each in hashes] if adapter else hashes
        return self._keys
