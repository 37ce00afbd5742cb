"""What the linker knows of SGLang's pools."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ucm.cache.base import PageRun, Pool, Prefix
from ucm.telemetry.faults import report_fault

# The names of SGLang's transfers. Each has its own slots, keys and hit policy.
KV = "kv"
WINDOW = "swa"
STATE = "mamba"

# The linker holds the whole forward pass until this transfer layer has arrived, so it is the place
# for every buffer that some reader touches without waiting on the layer counter.
FIRST_LAYER = 0


class UnsupportedPool(Exception):
    """SGLang keeps state that ucm cannot restore completely."""

    def __init__(self, what: str, way_out: str = "") -> None:
        advice = f"{way_out}, or run" if way_out else "Run"
        super().__init__(f"ucm does not support {what}. {advice} this model without ucm.")


@dataclass(frozen=True, eq=False)
class PoolSet:
    """Every pool of one rank. A prefix can be restored only if all of them have their share.

    `ingredients` say what decides the stored bytes. They are the same on every rank, and at every
    TP size where the bytes are.
    """

    pools: list[Pool]
    num_layers: int
    ingredients: dict[str, str]
    device_tokens: int
    counter_readers: tuple[Any, ...] = ()

    @property
    def linker_pools(self) -> dict[str, Pool]:
        """For the linker's `pools` attribute, from which SGLang learns what gets restored."""
        return {pool.source: pool for pool in reversed(self.pools)}

    def prefix(self, transfers: Iterable[Any], keys: Sequence[str] = ()) -> Prefix:
        """The pages that SGLang's transfers ask for; `keys` where no transfer names them."""
        try:
            by_source = _by_source(transfers)
            windows = {
                pool.name: len(by_source[pool.source].keys)
                for pool in self.pools
                if not pool.format.chained
            }
            return Prefix(by_source[KV].keys if KV in by_source else keys, windows)
        except Exception as error:
            report_fault("reading SGLang's transfers", error)
            return Prefix(())

    def runs(self, transfers: Iterable[Any], parent: str | None = None) -> list[PageRun]:
        """Each pool's pages in a load or an offload.

        A node of SGLang's tree may have lost its window or its recurrent state. Those pools are
        then left out.
        """
        try:
            by_source = _by_source(transfers)
            return [
                PageRun(
                    pool,
                    transfer.keys,
                    transfer.device_indices,
                    parent,
                    only_if_missing=getattr(transfer, "only_if_missing", False),
                )
                for pool in self.pools
                if (transfer := by_source.get(pool.source)) is not None
            ]
        except Exception as error:
            report_fault("reading SGLang's transfers", error)
            return []

    def bind_counter(self, counter: Any) -> None:
        """Give the layer counter to the pools that this version of SGLang leaves to the linker."""
        for reader in self.counter_readers:
            reader.register_layer_transfer_counter(counter)

    def unbind_counter(self) -> None:
        self.bind_counter(None)


def sglang_class(value: object) -> str | None:
    """The name of `value`'s exact class, if that is one of SGLang's memory classes.

    Pools are told apart by name so that a class which a later release moves or drops stops only the
    models that use it.
    """
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("sglang.srt.mem_cache.") else None


def _by_source(transfers: Iterable[Any]) -> dict[str, Any]:
    # A name is a string in SGLang 1.0 and a string-valued enum before it.
    return {getattr(t.name, "value", t.name): t for t in transfers if t.keys}
