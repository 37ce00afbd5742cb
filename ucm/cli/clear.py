"""`ucm clear`: drops cached pages and erases their bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace

import click

from ucm.cli import common
from ucm.cli.common import count
from ucm.cli.status import short_id
from ucm.config import values
from ucm.config.values import shown
from ucm.store import StoreError, StoreOptions, admin
from ucm.store.labels import Selection, tenant_name, tenant_named, tenant_of
from ucm.store.namespaces import NamespaceInfo
from ucm.store.remote import admin as remote_admin
from ucm.units import format_duration, format_size

_LOCAL_TIERS = ("host", "disk")
_TIERS = (*_LOCAL_TIERS, "remote")
_VARIABLES = {"disk": "UCM_DISK_PATH and UCM_DISK_SIZE", "remote": "UCM_REMOTE_URL"}
_MIN_PREFIX_CHARS = 4
_TAG_INGREDIENT = "tag"
# Longer than the 2 s for which the index leaves alone the slots of a writer that died.
PAGES_IN_USE_WAIT_S = 3.0


@click.command("clear")
@click.option(
    "--tier",
    "tiers",
    type=click.Choice(_TIERS),
    multiple=True,
    help="Only this tier; repeat it for several. By default, host and disk, and with --salt, "
    "--tenant or --older-than also remote.",
)
@click.option(
    "--namespace",
    metavar="N",
    help="Only this namespace: an id as `ucm status` shows it, or a UCM_NAMESPACE tag.",
)
@common.salt_option("Only the pages of requests with this cache_salt.")
@click.option(
    "--tenant",
    metavar="T",
    type=tenant_named,
    help="The same by a name that `ucm status` shows: a digest, default or unknown.",
)
@click.option(
    "--older-than",
    metavar="TIME",
    type=values.duration,
    help="Only pages that have been unused for this long, such as 24h.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@common.json_option
def command(
    tiers: Sequence[str],
    namespace: str | None,
    salt: str | None,
    tenant: int | None,
    older_than: int | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Drop cached pages and erase their bytes, safely beside running servers.

    A page must meet every condition that you give. The RAM tier's memory is freed only when all of
    it is cleared and no server is running. The GPU cache, other hosts' own tiers and files that are
    not ucm's are left alone.

    Without --yes, a script is only told what would be dropped, with exit status 2. If you select by
    tenant or age and one of the servers' tiers cannot be cleared, the exit status is 1.
    """
    if salt is not None and tenant is not None:
        raise common.BadUsage("Give either --salt or --tenant.")
    options = common.settings().store_options(to_inspect=True)
    selection = Selection(None, tenant if salt is None else tenant_of(salt), older_than)
    wanted = _wanted_tiers(tiers, selection, options)
    tiers = [name for name in wanted if name != "remote" or options.remote_url]
    before, unreached = admin.status(options), admin.unreached_tiers(options)
    chosen = before.namespaces if namespace is None else _named(namespace, before.namespaces)
    if not yes:
        _ask(chosen, tiers, selection)
    totals: Counter[str] = Counter()
    failures: list[str] = []
    for space in [None] if namespace is None else [info.id for info in chosen]:
        totals.update(_clear(options, tiers, replace(selection, namespace=space), failures.append))
    present = {"host": True, "disk": options.disk_paths, "remote": options.remote_url}
    left_alone = [name for name in _TIERS if present[name] and name not in tiers]
    if as_json:
        _print_json(totals, [name for name in _TIERS if name in left_alone + unreached])
    else:
        _print_dropped(totals, tiers, before, (namespace, selection) == (None, Selection()))
        _print_what_remains(totals, left_alone, "remote" in tiers)
    for name in unreached:
        problem = (
            f"Servers on this host have used a {name} tier that this command's settings do not "
            f"name, so it was left alone. To clear it, set {_VARIABLES[name]} as for them."
        )
        # A script that deletes a customer's data must not take this for success.
        if name in wanted and selection != Selection():
            failures.append(problem)
        else:
            click.echo(problem, err=True)
    if failures:
        raise common.Failure("\n".join(dict.fromkeys(failures)))


def _wanted_tiers(named: Sequence[str], selection: Selection, options: StoreOptions) -> list[str]:
    if "remote" in named and not options.remote_url:
        raise common.BadUsage("There is no remote tier. Set UCM_REMOTE_URL as for the servers.")
    # Emptying the remote costs every host its hits, so that is done only when it is named.
    default = _LOCAL_TIERS if selection == Selection() else _TIERS
    return [name for name in _TIERS if name in (named or default)]


def _clear(
    options: StoreOptions,
    tiers: Sequence[str],
    selection: Selection,
    on_remote_failure: Callable[[str], None],
) -> dict[str, int]:
    remote: dict[str, int] = {}
    with common.progress("Erasing") as update:

        def clear_remote() -> None:
            if "remote" not in tiers:
                return
            try:
                done = remote_admin.clear(options, selection, lambda n: update(n, None))
            except StoreError as error:
                on_remote_failure(str(error))
            else:
                remote.update(remote_objects=done.objects, unknown_objects=done.unknown_objects)

        local = admin.clear(
            options,
            tiers,
            selection.namespace,
            tenant=selection.tenant,
            older_than_s=selection.older_than_s,
            wait_s=PAGES_IN_USE_WAIT_S,
            meanwhile=clear_remote,
            progress=update,
        )
    return asdict(local) | remote


def _listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _print_dropped(
    totals: Counter[str], tiers: Sequence[str], before: admin.StoreStatus, is_everything: bool
) -> None:
    local = [name for name in _LOCAL_TIERS if name in tiers]
    dropped = [f"{count(totals[f'{name}_pages'], 'page')} from {name}" for name in local]
    if "remote_objects" in totals:
        dropped.append(f"{count(totals['remote_objects'], 'object')} from remote")
    if dropped:
        click.echo(f"Dropped {_listed(dropped)}.")
    for name in local:
        tier = getattr(before, name)
        if tier.paths and not tier.exists and not totals[f"{name}_pages"]:
            click.echo(
                f"There is no {name} tier in {_listed(map(str, tier.paths))}. If you expected one, "
                "run this as the servers' user and with their variables."
            )
    if totals["memory_freed"]:
        click.echo(f"Freed the RAM tier's {format_size(before.host.capacity_bytes)}.")
    elif "host" in tiers and is_everything and before.host.processes:
        click.echo("A server is running: its memory stays reserved.")


def _print_json(totals: Counter[str], left_alone: list[str]) -> None:
    """Beyond the first three keys, only those appear that have something to say."""
    result: dict[str, object] = {name: totals[name] for name in ("host_pages", "disk_pages")}
    result |= {name: n for name, n in totals.items() if n or name == "remote_objects"}
    result["memory_freed"] = bool(totals["memory_freed"])
    if totals["old_host_in_use"]:
        result["old_host_in_use"] = True
    common.print_json(result | ({"left_alone": left_alone} if left_alone else {}))


def _print_what_remains(totals: Counter[str], left_alone: list[str], has_remote: bool) -> None:
    if totals["in_use_pages"]:
        click.echo(
            f"Requests are still using {count(totals['in_use_pages'], 'dropped page')}. These no "
            "longer hit, and their server erases them when it is done with them."
        )
    unknown = [count(totals["unknown_pages"], "page")] if totals["unknown_pages"] else []
    unknown += ["remote objects"] if totals["unknown_objects"] else []  # not all can be counted
    if unknown:
        click.echo(
            f"Some of the selected data may remain in {' and '.join(unknown)} of no known tenant, "
            "which an older ucm stored. To drop those too, run `ucm clear --tenant unknown`."
        )
    if totals["old_host_in_use"]:
        click.echo(
            "Servers of an older ucm are running with a RAM tier of their own, which was left "
            "alone. Stop them and clear again."
        )
    for name in left_alone:
        click.echo(
            f"The {name} tier was left alone, and its pages still hit. `--tier {name}` clears it."
        )
    if has_remote:
        click.echo("Other hosts have RAM and SSD tiers of their own. Clear those on each host.")
    click.echo(
        "Each running engine's device cache needs its own flush: POST /flush_cache for SGLang, "
        "or /reset_prefix_cache for vLLM."
    )


def _named(name: str, found: Sequence[NamespaceInfo]) -> list[NamespaceInfo]:
    exact = [info for info in found if info.id == name]
    tagged = [info for info in found if name and info.ingredients.get(_TAG_INGREDIENT) == name]
    begun = [info for info in found if len(name) >= _MIN_PREFIX_CHARS and info.id.startswith(name)]
    if exact or tagged or len(begun) == 1:
        return exact or tagged or begun
    if begun:
        ids = ", ".join(info.id for info in begun)
        raise common.BadUsage(f"{shown(name)} is the start of several ids. Name one of: {ids}.")
    known = f"These do: {', '.join(map(short_id, found))}." if found else "Nothing is cached."
    raise common.BadUsage(f"No namespace called {shown(name)} holds pages. {known}")


def _ask(chosen: Sequence[NamespaceInfo], tiers: Sequence[str], selection: Selection) -> None:
    if selection == Selection():
        pages = {
            name: sum(getattr(info, f"{name}_pages") for info in chosen) for name in _LOCAL_TIERS
        }
        amounts = {name: count(number, "page") for name, number in pages.items()}
        amounts["remote"] = "the pages of all hosts"
        what = _listed(f"{amounts[name]} from {name}" for name in tiers)
        common.confirm(
            f"drop {what}" + (f", in {count(len(chosen), 'namespace')}" if chosen else "")
        )
        return
    whose = "" if selection.tenant is None else f" of tenant {tenant_name(selection.tenant)}"
    age = selection.older_than_s
    unused = "" if age is None else f" that have been unused for {format_duration(int(age))}"
    common.confirm(f"drop the pages{whose}{unused} from {_listed(tiers)}")
