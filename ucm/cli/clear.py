"""`ucm clear`: drops cached pages and erases their bytes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

import click

from ucm.cli import common
from ucm.cli.common import count
from ucm.cli.status import host_title, short_id
from ucm.config import values
from ucm.config.values import shown
from ucm.store import StoreError, StoreOptions, admin, usage
from ucm.store.journal import Entries
from ucm.store.labels import (
    DEFAULT_TENANT,
    Selection,
    tenant_key,
    tenant_name,
    tenant_named,
    tenant_of,
)
from ucm.store.namespaces import NamespaceInfo
from ucm.store.remote import admin as remote_admin
from ucm.store.remote import hosts
from ucm.store.remote.deletions import Exchange, share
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
    help="The same by a name that `ucm status` shows: 12 digits, default or unknown.",
)
@click.option(
    "--older-than",
    metavar="TIME",
    type=values.duration,
    help="Only pages that have been unused for this long, such as 24h.",
)
@click.option(
    "--wait",
    metavar="TIME",
    type=values.duration,
    help="Wait this long, such as 60s, for every host to apply the deletion. Fail if one has not.",
)
@click.option("--dry-run", is_flag=True, help="Only count what would be dropped.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@common.json_option
def command(
    tiers: Sequence[str],
    namespace: str | None,
    salt: str | None,
    tenant: int | None,
    older_than: int | None,
    wait: int | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Drop cached pages and erase their bytes, safely beside running servers.

    A page must meet every condition that you give. With --salt or --tenant, and no --tier or
    --older-than, it is a deletion: every host that shares the remote applies it, and its engines
    forget the tenant too. The RAM tier's memory is freed only when all of it is cleared and no
    server is running.

    Without --yes, a script is only told what would be dropped, with exit status 2. If you select
    pages and some may remain where this command cannot reach, the exit status is 1.
    """
    if salt is not None and tenant is not None:
        raise common.BadUsage("Give either --salt or --tenant.")
    options = common.settings().store_options(to_inspect=True)
    is_stranger = False
    if tenant is not None and tenant > DEFAULT_TENANT:
        known = usage.tenant_shown_as(options, tenant)
        tenant, is_stranger = known or tenant, known is None
    selection = Selection(None, tenant if salt is None else tenant_of(salt), older_than)
    wanted = _wanted_tiers(tiers, selection, options)
    tiers = [name for name in wanted if name != "remote" or options.remote_url]
    is_deletion = len(wanted) == len(_TIERS) and older_than is None
    if wait is not None and not is_deletion:
        raise common.BadUsage("--wait needs --salt or --tenant, without --tier or --older-than.")
    is_deletion &= not (dry_run or is_stranger)
    before, unreached = admin.status(options), admin.unreached_tiers(options)
    chosen = before.namespaces if namespace is None else _named(namespace, before.namespaces)
    if not (yes or dry_run):
        _ask(chosen, tiers, selection, options)
    job = Job(options, tiers, dry_run, PAGES_IN_USE_WAIT_S)
    for space in [None] if namespace is None else [info.id for info in chosen]:
        (job.delete if is_deletion else job.clear)(replace(selection, namespace=space))
    has_told_hosts = is_deletion and "remote" in tiers and not job.failures
    if has_told_hosts:
        job.await_hosts(wait or 0)
    totals, is_everything = job.totals, (namespace, selection) == (None, Selection())
    present = {"host": True, "disk": options.disk_paths, "remote": options.remote_url}
    left_alone = [name for name in _TIERS if present[name] and name not in tiers]
    if as_json:
        silent = job.silent_hosts if wait is not None else None
        _print_json(totals, [name for name in _TIERS if name in left_alone + unreached], silent)
    else:
        _print_dropped(job, before, is_everything)
        if not dry_run:
            engines_forget = is_deletion and (selection.tenant or 0) > DEFAULT_TENANT
            _print_what_remains(totals, left_alone, engines_forget)
        if has_told_hosts and not job.silent_hosts and wait is not None:
            click.echo("Every host has applied the deletion.")
        elif has_told_hosts and wait is None:
            click.echo(
                "Other hosts apply the deletion next. `ucm status --fleet` shows which have."
            )
    if wait is not None:
        job.failures += [f"{host_title(host)} has not answered." for host in job.silent_hosts]
    doubts = list(_doubts(job, [name for name in unreached if is_everything or name in wanted]))
    has_store = before.host.exists or before.disk.exists or job.has_fleet
    if not (has_store or totals["remote_objects"] or is_everything):
        doubts.append("No store was found. Run this as the servers' user, with their variables.")
    elif is_stranger:
        doubts.append("This host knows no tenant of that name. Give --salt, which works anywhere.")
    if is_everything and doubts:
        click.echo("\n".join(doubts), err=True)
    # A script that deletes a customer's data must not take a doubt for success.
    if failures := job.failures + ([] if is_everything else doubts):
        raise common.Failure("\n".join(dict.fromkeys(failures)))


@dataclass
class Job:
    """A remote that fails does not keep the local tiers from being cleared."""

    options: StoreOptions
    tiers: Sequence[str]
    dry_run: bool = False
    wait_s: float = 0.0  # for pages that are in use
    totals: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    entries: Entries = field(default_factory=Entries)
    silent_hosts: list[hosts.Host] = field(default_factory=list)
    has_fleet: bool = False

    def clear(self, selection: Selection) -> None:
        self._clear_remote(selection)  # first, or the local tiers could be refilled from it
        if local := [name for name in self.tiers if name in _LOCAL_TIERS]:
            with common.progress("Erasing") as update:
                done = admin.clear(
                    self.options,
                    local,
                    **asdict(selection),
                    wait_s=self.wait_s,
                    progress=update,
                    dry_run=self.dry_run,
                )
            self.totals.update(asdict(done))

    def delete(self, selection: Selection) -> None:
        """The other hosts hear first, because erasing may take long."""
        known = admin.journal(self.options)
        self.entries = known.with_deletion(*selection.owner)
        if "remote" in self.tiers:
            # `_clear_remote` tries again, and says what is wrong.
            with contextlib.suppress(StoreError), remote_admin.visit(self.options) as remote:
                self.has_fleet = bool(hosts.read_hosts(remote.records))
                known = known.merged(Exchange(remote.records, known).theirs)
                self.entries = known.with_deletion(*selection.owner)
                share(remote.records, self.entries)
        with common.progress("Erasing") as update:
            done = admin.apply(self.options, self.entries, self.wait_s, update)
        self.totals.update(asdict(done))
        self._clear_remote(selection, self.entries)

    def await_hosts(self, timeout_s: float) -> None:
        """This host needs no server to answer for it."""
        own_id = hosts.own_id(self.options, usage.tier_folders(self.options))
        with remote_admin.visit(self.options, "cannot tell which hosts have answered") as remote:
            hosts.confirm(remote.records, own_id, self.entries)
            self.silent_hosts = hosts.await_hosts(remote.records, self.entries, own_id, timeout_s)

    def _clear_remote(self, selection: Selection, entries: Entries | None = None) -> None:
        if "remote" not in self.tiers:
            return
        try:
            with common.progress("Erasing in the remote") as update:
                done = remote_admin.clear(
                    self.options, selection, lambda n: update(n, None), self.dry_run, entries
                )
        except StoreError as error:
            self.failures.append(str(error))
        else:
            self.totals.update(remote_objects=done.objects, unknown_objects=done.unknown_objects)


def _doubts(job: Job, unreached: Sequence[str]) -> Iterator[str]:
    """Where the selected pages may still be."""
    for name in unreached:
        yield (
            f"Servers on this host have used a {name} tier that this command's settings do not "
            f"name, so it was left alone. To clear it, set {_VARIABLES[name]} as for them."
        )
    if job.tiers != ["remote"]:
        for path in usage.other_users_folders(job.options):
            yield f"{path} is another user's store, and was left alone. Run this as that user too."
    if job.totals["old_host_in_use"]:
        yield (
            "Servers of an older ucm are running with a RAM tier of their own, which was left "
            "alone. Stop them and clear again."
        )


def _wanted_tiers(named: Sequence[str], selection: Selection, options: StoreOptions) -> list[str]:
    if "remote" in named and not options.remote_url:
        raise common.BadUsage("There is no remote tier. Set UCM_REMOTE_URL as for the servers.")
    # Emptying the remote costs every host its hits, so that is done only when it is named.
    default = _LOCAL_TIERS if selection == Selection() else _TIERS
    return [name for name in _TIERS if name in (named or default)]


def _listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _print_dropped(job: Job, before: admin.StoreStatus, is_everything: bool) -> None:
    totals, tiers = job.totals, job.tiers
    local = [name for name in _LOCAL_TIERS if name in tiers]
    dropped = [f"{count(totals[f'{name}_pages'], 'page')} from {name}" for name in local]
    if "remote_objects" in totals:
        dropped.append(f"{count(totals['remote_objects'], 'object')} from remote")
    if dropped:
        click.echo(f"{'Would drop' if job.dry_run else 'Dropped'} {_listed(dropped)}.")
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


def _print_json(
    totals: Counter[str], left_alone: list[str], silent: list[hosts.Host] | None
) -> None:
    """Beyond the first three keys, only those appear that have something to say."""
    result: dict[str, object] = {name: totals[name] for name in ("host_pages", "disk_pages")}
    result |= {name: n for name, n in totals.items() if n or name == "remote_objects"}
    result["memory_freed"] = bool(totals["memory_freed"])
    if totals["old_host_in_use"]:
        result["old_host_in_use"] = True
    if silent is not None:
        result["unanswered_hosts"] = [host.name for host in silent]
    common.print_json(result | ({"left_alone": left_alone} if left_alone else {}))


def _print_what_remains(totals: Counter[str], left_alone: list[str], engines_forget: bool) -> None:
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
    for name in left_alone:
        click.echo(
            f"The {name} tier was left alone, and its pages still hit. `--tier {name}` clears it."
        )
    if not engines_forget:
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


def _ask(
    chosen: Sequence[NamespaceInfo],
    tiers: Sequence[str],
    selection: Selection,
    options: StoreOptions,
) -> None:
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
    key = tenant_key(options.secret, usage.tier_folders(options))
    whose = "" if selection.tenant is None else f" of tenant {tenant_name(selection.tenant, key)}"
    age = selection.older_than_s
    unused = "" if age is None else f" that have been unused for {format_duration(int(age))}"
    common.confirm(f"drop the pages{whose}{unused} from {_listed(tiers)}")
