"""`ucm status`: how full the tiers are, and with whose pages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from ucm.cli import common
from ucm.cli.common import count
from ucm.config import Settings
from ucm.store import admin, remote
from ucm.store.namespaces import NamespaceInfo, differences
from ucm.store.options import StoreError, StoreOptions
from ucm.store.remote import hosts
from ucm.store.remote.admin import visit
from ucm.store.remote.deletions import remote_digests
from ucm.store.usage import TenantUsage, fold
from ucm.telemetry import speeds
from ucm.units import format_size

SHORT_ID_CHARS = 12
REMOTE_TIMEOUT_S = 5.0
_MAX_VALUE_CHARS = 40
_SHOWN_TENANTS = 10


@click.command("status")
@click.option("--fleet", is_flag=True, help="List the hosts that use the remote tier instead.")
@common.json_option
def command(fleet: bool, as_json: bool) -> None:
    """Show how full the tiers are, and with which models.

    Where one model has pages under several namespaces, this says what sets each apart from the
    newest: that is why a server does not hit them. Safe beside running servers.
    """
    settings = common.settings()
    if fleet:
        return _show_fleet(settings.store_options(to_inspect=True), as_json)
    store = admin.status(settings.store_options(to_inspect=True))
    far = remote_status(settings, REMOTE_TIMEOUT_S)
    measured = speeds.read_all(settings.host_path)
    if as_json:
        namespaces = [
            {name: value for name, value in asdict(info).items() if name != "doubts"}
            | {"differs_from": _differs_from(info, store.namespaces)}
            | {"failed_recheck": bool(info.doubts.at)}
            for info in store.namespaces
        ]
        shown = asdict(store) | {"namespaces": namespaces}
        unsent = {"dropped": shown.pop("remote_dropped")}
        shown["remote"] = far and asdict(far) | unsent
        common.print_json(shown | {"speeds": [asdict(each) for each in measured]})
        return
    console = common.console()
    _print_tiers(console, store, far)
    _print_speeds(console, measured)
    _print_namespaces(console, store.namespaces)
    _print_tenants(console, store.tenants)
    _print_differences(console, store.namespaces)
    for path in store.other_formats:
        console.print(f"\n{path} is a store of another ucm version, which this one leaves alone.")


def _show_fleet(options: StoreOptions, as_json: bool) -> None:
    if not options.remote_url:
        raise common.BadUsage("There is no remote tier. Set UCM_REMOTE_URL as for the servers.")
    with visit(options) as far:
        digests, found = remote_digests(far.records), hosts.read_hosts(far.records)
    if as_json:
        listed = [
            {name: getattr(host, name) for name in ("name", "version", "last_seen", "tiers")}
            | {"applied_every_deletion": host.applied == digests}
            for host in found
        ]
        return common.print_json({"hosts": listed})
    table = common.table("Host", "Version", "Last seen", ">RAM used", ">SSD used", "Deletions")
    for host in found:
        seen = f"{datetime.fromtimestamp(host.last_seen):%Y-%m-%d %H:%M:%S}"
        tiers = (host.tiers.get(name) for name in ("host", "disk"))
        sizes = (format_size(tier["used_bytes"]) if tier else "off" for tier in tiers)
        state = Text("applied") if host.applied == digests else Text("behind", style="red")
        table.add_row(host_title(host), _printable(host.version), seen, *sizes, state)
    common.console().print(table if found else "No host has used this remote tier lately.")


def host_title(host: hosts.Host) -> str:
    """A machine may have several stores, so its name is not enough."""
    return _printable(f"{host.name}:{host.tiers['host']['paths'][0]}")


def remote_status(
    settings: Settings, timeout_s: float, *, bandwidth: bool = False
) -> remote.RemoteStatus | None:
    """None if the tier is off. A missing client package is one more way to be unreachable."""
    url = settings.remote_url
    if url is None:
        return None
    try:
        return remote.probe(
            url,
            capacity_bytes=settings.remote_size,
            timeout_s=timeout_s,
            bandwidth=bandwidth,
            server=settings.store_options(to_inspect=True),
        )
    except StoreError as error:
        return remote.RemoteStatus(str(remote.parse_url(url)), error=str(error))


def _print_tiers(
    console: Console, store: admin.StoreStatus, far: remote.RemoteStatus | None
) -> None:
    table = common.table("Tier", ">Used", ">Capacity", ">Full", ">Pages", "State", "Where")
    for column in table.columns[:5]:
        column.no_wrap = True
    for name, tier in (("host", store.host), ("disk", store.disk)):
        if not tier.paths:
            table.add_row(name, *[""] * 4, "off")
            continue
        use = _use(tier.used_bytes, tier.capacity_bytes)
        table.add_row(name, *use, f"{tier.pages:,}", _state(tier), "\n".join(map(str, tier.paths)))
    if far is None:
        table.add_row("remote", *[""] * 4, "off")
    elif far.reachable:
        use = _use(far.used_bytes, far.capacity_bytes)
        table.add_row("remote", *use, "", f"{far.round_trip_ms:.2f} ms away", far.url)
    else:
        table.add_row("remote", *[""] * 4, Text("unreachable", style="red"), far.url)
    console.print(table)
    unwritten = {"RAM": store.host.dropped, "SSD": store.disk.dropped}
    for name, dropped in (unwritten | {"remote": store.remote_dropped}).items():
        if dropped:
            reasons = ", ".join(f"{pages:,} {reason}" for reason, pages in dropped.items())
            console.print(f"\nPages that were not written to the {name} tier: {reasons}.")
    if store.host.waiting_bytes is not None:
        console.print(
            f"\nA RAM size of {format_size(store.host.waiting_bytes)} is waiting. It applies when "
            "a server starts with it after all servers on this host have stopped."
        )
    if far and far.error:
        console.print(f"\nThe remote tier: {far.error}")


def _use(used_bytes: int | None, capacity_bytes: int | None) -> list[str]:
    sizes = ["unknown" if n is None else format_size(n) for n in (used_bytes, capacity_bytes)]
    known = used_bytes is not None and capacity_bytes
    return [*sizes, f"{(used_bytes or 0) / (capacity_bytes or 1):.0%}" if known else ""]


def _state(tier: admin.TierStatus) -> Text:
    if not tier.exists:
        return Text("not made yet")
    if not tier.healthy:
        return Text("failing: see the server's log", style="red")
    if not tier.processes:
        return Text("idle")
    pinned = f", {tier.pinned_pages:,} pinned" if tier.pinned_pages else ""
    return Text(f"{tier.processes:,} attached{pinned}")


def _print_speeds(console: Console, measured: Sequence[speeds.Speeds]) -> None:
    if not measured:
        return
    console.print("\nWhat running servers have measured, in tokens a second:")
    table = common.table("Served as", ">Replica", ">Prefill", ">Host", ">Disk", ">Remote")
    for each in measured:
        loads = (each.load_tokens_per_s.get(tier) for tier in ("host", "disk", "remote"))
        rates = (f"{rate:,.0f}" if rate else "-" for rate in (each.prefill_tokens_per_s, *loads))
        table.add_row(_printable(each.served_name), str(each.dp_rank + each.attn_dp_rank), *rates)
    console.print(table)


def _print_namespaces(console: Console, found: Sequence[NamespaceInfo]) -> None:
    console.print()
    if not found:
        console.print("No pages are cached on this host.")
        return
    table = common.table("Namespace", "Model", "Served as", ">Host", ">Disk", "Last started")
    for column in (table.columns[0], *table.columns[3:]):
        column.no_wrap = True
    for info in found:
        started = f"{datetime.fromtimestamp(info.last_started):%Y-%m-%d %H:%M}"
        table.add_row(
            short_id(info),
            _printable(info.model) or "unknown",
            _printable(info.served_name) or "unknown",
            format_size(info.host_bytes),
            format_size(info.disk_bytes),
            started if info.last_started else "unknown",
        )
    console.print(table)
    for info in found:
        if info.doubts.at:
            console.print(
                f"\nNamespace {short_id(info)} has failed a recheck, so its pages may be wrong. "
                "A server that starts takes no hit from it until other prompts agree. "
                f"`ucm clear --namespace {short_id(info)}` deletes them."
            )


def _print_tenants(console: Console, tenants: Sequence[TenantUsage]) -> None:
    if not tenants:
        return
    console.print()
    table = common.table("Tenant", ">Host", ">Disk", ">Kept in host", ">Kept on disk")
    for each in fold(tenants, _SHOWN_TENANTS):
        name = each.tenant if each.tenants == 1 else f"{each.tenants:,} others"
        sizes = (each.host_bytes, each.disk_bytes, each.host_kept_bytes, each.disk_kept_bytes)
        table.add_row(name, *map(format_size, sizes))
    console.print(table)


def short_id(info: NamespaceInfo) -> str:
    """A digest is cut short; `ucm clear` takes the start of one."""
    is_digest = all(character in "0123456789abcdef" for character in info.id)
    return info.id[:SHORT_ID_CHARS] if is_digest else info.id


def _newest_of_model(info: NamespaceInfo, found: Sequence[NamespaceInfo]) -> NamespaceInfo | None:
    """The most recently started namespace of the same model, unless that is `info` itself."""
    newest = next(other for other in found if other.model == info.model)
    return newest if info.model and newest is not info else None


def _differs_from(info: NamespaceInfo, found: Sequence[NamespaceInfo]) -> dict[str, Any] | None:
    newest = _newest_of_model(info, found)
    if newest is None:
        return None
    return {"id": newest.id, "ingredients": differences(info.ingredients, newest.ingredients)}


def _print_differences(console: Console, found: Sequence[NamespaceInfo]) -> None:
    for info in found:
        newest = _newest_of_model(info, found)
        if newest is None:
            continue
        names = differences(info.ingredients, newest.ingredients)
        console.print(
            f"\nThe newest namespace of {_printable(info.model)} cannot hit the pages of "
            f"{short_id(info)}. They differ in {count(len(names), 'ingredient')}:"
        )
        table = common.table("Ingredient", f"{short_id(newest)} (newest)", short_id(info))
        for name in names:
            pair = (newest.ingredients.get(name), info.ingredients.get(name))
            table.add_row(_printable(name), *_where_they_differ(*pair))
        console.print(table)


def _where_they_differ(first: str | None, second: str | None) -> list[str]:
    """Long values are cut to a window around their first difference."""
    texts = ["not set" if value is None else value or '""' for value in (first, second)]
    same = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), None)
    same = min(map(len, texts)) if same is None else same
    start = 0 if same < _MAX_VALUE_CHARS - 10 else same - 20
    end = start + _MAX_VALUE_CHARS
    if max(map(len, texts)) <= _MAX_VALUE_CHARS:
        start, end = 0, _MAX_VALUE_CHARS
    return [
        _printable("..." * (start > 0) + text[start:end] + "..." * (len(text) > end))
        for text in texts
    ]


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]
