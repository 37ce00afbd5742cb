"""Every setting, with its type, its reader and its default."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator

from ucm.config import machine, values
from ucm.config.values import Percentage, milliseconds, one_of, or_auto, or_off, whole
from ucm.logger.output import DEFAULT_MAX_FILES, DEFAULT_MAX_SIZE_BYTES
from ucm.store import StoreError, StoreOptions
from ucm.units import TIB, format_size

Read = PlainValidator
# Unless the rate is 0, a request with this in its id is always rechecked. `ucm verify` sends one.
RECHECK_ID = "ucm-recheck-"
# A request with this in its id gets a receipt under this name. `ucm warm` sends them.
RECEIPT = "ucm-receipt"


class Choices(BaseModel):
    """What a user can say. A field's name is its YAML key; `UCM_` + upper case is its variable."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    host_size: Annotated[int | Percentage | None, Read(or_auto(values.tier_size))] = None
    host_path: Annotated[Path, Read(values.path)] = Path("/dev/shm")
    disk_size: Annotated[int | Percentage | None, Read(or_auto(values.tier_size))] = None
    disk_path: Annotated[tuple[Path, ...] | None, Read(or_auto(values.paths))] = None
    disk_write_budget: Annotated[int | None, Read(or_auto(values.write_budget))] = None
    io_direct: Annotated[bool, Read(values.switch)] = True
    io_threads: Annotated[int, Read(whole(1, 256))] = 16
    remote_url: Annotated[str | None, Read(or_off(values.remote_url)), Field(repr=False)] = None
    remote_size: Annotated[int, Read(values.positive_size)] = TIB
    secret: Annotated[str | None, Read(values.secret), Field(repr=False)] = None
    secret_file: Annotated[Path | None, Read(or_off(values.path))] = None

    ttl: Annotated[int | None, Read(or_off(values.duration))] = None
    keep_share: Annotated[float, Read(values.rate)] = 0.25
    tenant_share: Annotated[float | None, Read(or_off(values.tenant_share))] = None

    namespace: Annotated[str, Read(values.text)] = ""
    weight_version: Annotated[str | None, Read(or_off(values.text))] = None
    trust_weight_version: Annotated[bool, Read(values.switch)] = False
    trust_media_ids: Annotated[bool, Read(values.switch)] = False
    old_pages_engine: Annotated[str | None, Read(or_off(values.version))] = None

    on_error: Annotated[Literal["stop", "bypass"], Read(one_of("stop", "bypass"))] = "stop"
    stage_timeout_ms: Annotated[int | None, Read(or_auto(milliseconds(0)))] = None
    stall_timeout_ms: Annotated[int, Read(milliseconds(1))] = 5000
    probe_interval_ms: Annotated[int, Read(milliseconds(1))] = 2000
    drain_timeout_ms: Annotated[int, Read(milliseconds(0))] = 10000

    copy_path: Annotated[
        Literal["auto", "cuda", "native", "torch"], Read(one_of("auto", "cuda", "native", "torch"))
    ] = "auto"
    copy_blocks: Annotated[int | None, Read(or_auto(whole(1, 1024)))] = None
    audit_rate: Annotated[float, Read(values.rate)] = 0.0
    recheck_rate: Annotated[float | None, Read(or_auto(values.rate))] = None

    log_level: Annotated[str, Read(values.log_level)] = "info"
    log_path: Annotated[Path | None, Read(or_off(values.path))] = None
    log_max_files: Annotated[int, Read(whole(1, 1000))] = DEFAULT_MAX_FILES
    log_max_size: Annotated[int, Read(values.log_size)] = DEFAULT_MAX_SIZE_BYTES
    kv_events: Annotated[bool, Read(values.switch)] = True
    trace_path: Annotated[Path | None, Read(or_off(values.path))] = None

    config_file: Annotated[Path | None, Read(or_off(values.path))] = None


NAMES = tuple(Choices.model_fields)


def variable_of(name: str) -> str:
    return "UNIFIEDCACHE_CONFIG_FILE" if name == "config_file" else f"UCM_{name.upper()}"


class Settings(Choices):
    """The settings in effect on this machine; made by `load_settings`.

    Sizes are bytes for the whole host. `disk_size` is 0 when the SSD tier is off. `host_size` is 0
    when ucm only traces. `disk_write_budget` is None when it is off.
    """

    host_size: int
    disk_size: int
    disk_path: tuple[Path, ...]

    sources: dict[str, str]
    """For each setting, where its value came from, in words."""
    defaulted: frozenset[str]
    """The settings that the user did not choose."""
    warnings: tuple[str, ...]
    disk_problem: str | None
    """Why the SSD tier is off, if the user did not turn it off. It is among the warnings."""

    @property
    def only_traces(self) -> bool:
        return self.host_size == 0

    @property
    def host_size_awaits_engine(self) -> bool:
        """A container's limit may be meant for the engine alone. Its default RAM tier is then what
        the settings give when they are read again, after the model has loaded."""
        is_limited = machine.memory_limit_bytes() < machine.physical_memory_bytes()
        return is_limited and "host_size" in self.defaulted

    def stage_timeout_s(self, tokens: int) -> float:
        """How long a request may wait for `tokens` tokens from the SSD or the remote tier."""
        if self.stage_timeout_ms is not None:
            return self.stage_timeout_ms / 1000
        return 1.0 + 0.25 * tokens / 1024

    def percent_of_medium(self, tier: Literal["host", "disk"], size_bytes: int) -> float:
        """`size_bytes` as a percentage of the memory that the cgroup allows, or of the SSD folders'
        file systems. That is what `%` means in a size setting. It is 0 with no SSD folder."""
        if tier == "host":
            total_bytes = machine.memory_limit_bytes()
        else:
            total_bytes = machine.space_of(self.disk_path).total_bytes
        return 100 * size_bytes / total_bytes if total_bytes else 0.0

    def memory_problem(self) -> str | None:
        """Why a chosen host size cannot work here, if it cannot."""
        limit_bytes = machine.memory_limit_bytes()
        if "host_size" in self.defaulted or self.host_size < limit_bytes:
            return None
        if not machine.is_in_memory(self.host_path):
            return None
        return (
            f"host_size is {format_size(self.host_size)} ({self.sources['host_size']}), but this "
            f"machine or its cgroup allows {format_size(limit_bytes)} of memory in all. "
            "Lower UCM_HOST_SIZE, or raise the memory limit."
        )

    def store_options(self, *, to_inspect: bool = False) -> StoreOptions:
        """Raises StoreError if the host tier exceeds the memory limit, since reserving it would
        get the process killed. A caller that only wants `to_inspect` the store skips that check."""
        if not to_inspect and (problem := self.memory_problem()):
            raise StoreError(problem)
        return StoreOptions(
            host_path=self.host_path,
            host_size=self.host_size,
            disk_paths=self.disk_path if self.disk_size else (),
            disk_size=self.disk_size,
            remote_url=self.remote_url,
            remote_size=self.remote_size,
            remote_size_is_default="remote_size" in self.defaulted,
            host_size_is_default="host_size" in self.defaulted,
            disk_size_is_default="disk_size" in self.defaulted,
            disk_path_is_default="disk_path" in self.defaulted,
            io_direct=self.io_direct,
            io_threads=self.io_threads,
            disk_write_budget=self.disk_write_budget,
            stall_timeout_s=self.stall_timeout_ms / 1000,
            probe_interval_s=self.probe_interval_ms / 1000,
            drain_timeout_s=self.drain_timeout_ms / 1000,
            ttl_s=self.ttl,
            keep_share=self.keep_share,
            tenant_share=self.tenant_share,
            secret=self.secret,
            available_memory=machine.available_memory_bytes
            if "host_size" in self.defaulted
            else None,
        )
