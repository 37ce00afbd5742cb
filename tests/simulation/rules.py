"""What must hold. Each rule compares the real fleet with the model, and is given the `Run`.

Where ucm promises something "soon", a rule waits for it. So a slow machine cannot fail a test.
"""

import itertools
import time
from collections import Counter

from tests.simulation.model import CONVERSATIONS, Prompt
from tests.simulation.pages import pages_in
from tests.support.hints import envelope, fetch, release, retain
from ucm.store import admin

AFTER_EACH_STEP, AT_REST = [], []
PATIENCE_S = 30
UNUSED_CONVERSATIONS = itertools.count(CONVERSATIONS)


def after_each_step(rule):
    AFTER_EACH_STEP.append(rule)
    return rule


def at_rest(rule):
    """For a rule that holds once no tier has a fault and no request is left."""
    AT_REST.append(rule)
    return rule


def soon(run, problem):
    """Lets the servers take steps until `problem` returns nothing."""
    deadline = time.monotonic() + PATIENCE_S
    while found := problem():
        assert time.monotonic() < deadline, found
        time.sleep(0.005)
        for server in run.fleet.servers:
            server.call("step")


def check_hit(run, prompt, hit):
    """Each action that learns of a hit calls this."""
    longest = run.model.longest_hit(prompt)
    assert hit <= longest, f"{prompt} hits {hit} pages, but only {longest} may still be stored"


def check_tail(run, prompt, loaded, chunks):
    """A request whose device has lost a part of its head may load what it has stored itself."""
    if not any(lost for _, lost in chunks):
        gone = [page for page in loaded if page not in run.model.idle_s]
        assert not gone, f"{prompt} hits the pages {gone}, which may no longer be stored"


@after_each_step
def only_requests_pin_pages_and_within_their_share(run):
    def problem():
        for host in run.fleet.hosts:
            pinned, ram_pages = host.servers[0].call("ram")
            if pinned > (most := run.model.most_pinned(host, ram_pages)):
                return f"host {host} has {pinned} of {ram_pages} pages pinned, and may have {most}"

    # Pages on their way to or from a tier are pinned too, for as long as that tier holds them up.
    if not any(
        tier.fault and tier.fault.startswith(("stalled", "slow")) for tier in run.fleet.tiers
    ):
        soon(run, problem)


@at_rest
def no_file_holds_what_is_gone(run):
    model, remote = run.model, run.fleet.remote
    folders = [folder for host in run.fleet.hosts for folder in (host.ram, host.ssd)]
    folders += [remote.path] if remote else []

    def problem():
        for folder in folders:
            if left := pages_in(folder) & (model.cleared | model.expired):
                cleared, expired = sorted(left & model.cleared), sorted(left - model.cleared)
                return f"{folder} holds the cleared pages {cleared} and the expired {expired}"

    soon(run, problem)


@after_each_step
def every_page_has_a_tenant(run):
    """`ucm clear --salt` would overlook one that has none."""
    for host in run.fleet.hosts:
        tenants = [usage.tenant for usage in admin.status(host.options).tenants]
        assert "unknown" not in tenants, f"host {host} holds pages that have lost their tenant"


@at_rest
def the_status_has_every_dropped_page(run):
    """It may have more, from servers that have been killed."""

    def problem():
        for host in run.fleet.hosts:
            counts = [server.call("drops") for server in host.servers]
            dropped, reported = (sum(each, Counter()) for each in zip(*counts, strict=True))
            status = admin.status(host.options)
            shown = {"host": status.host.dropped, "remote": status.remote_dropped}
            for tier, reasons in shown.items():
                if sum(reasons.values()) < max(dropped[tier], reported[tier]):
                    return f"{host} shows {shown}, but dropped {dropped} and reported {reported}"

    soon(run, problem)


@at_rest
def the_indexes_are_sound(run):
    for host in run.fleet.hosts:
        host.servers[0].call("check_integrity")


def serve(server, prompt, *hints):
    """A request that the model knows nothing of. Returns its hit, by tier."""
    server.call("arrive", "fresh", prompt, 0, hints and envelope(*hints))
    server.call("wait", "fresh", prompt, PATIENCE_S)
    hit, tiers = server.call("admit", "fresh", prompt)
    wrong = server.call("load", "fresh", prompt.pages[:hit]) if hit else set()
    assert not wrong, f"the pages {wrong} were loaded with wrong bytes"
    server.call("offload", "fresh", prompt, hit)
    return tiers if wrong is not None else None


@at_rest
def hints_are_obeyed(run):
    host = run.fleet.hosts[0]
    server = host.servers[0]

    def kept_after(prompt, *hints):
        serve(server, prompt, *hints)
        run.fleet.settle()
        return server.call("kept_pages")

    def problem():
        prompt = Prompt("ann", next(UNUSED_CONVERSATIONS), 4)
        short = prompt._replace(length=0)
        found = [
            kept_after(prompt, retain("fresh")),
            kept_after(short._replace(salt="bob"), release("fresh")),
            kept_after(short, release("fresh")),
        ]
        admin.clear(host.options, ["host"], wait_s=0)
        kept_after(short, fetch(prompt.pages))
        found.append(serve(server, prompt))
        if found != [4, 4, 0, (4, 0, 0)]:
            return f"a retain, a stranger's release, a release and a fetch give {found}"

    soon(run, problem)


@at_rest
def every_server_of_a_host_sees_a_break(run):
    host = run.fleet.hosts[0]

    def problem():
        prompt = Prompt("bob", next(UNUSED_CONVERSATIONS), 5)
        serve(host.servers[1], prompt)
        run.fleet.settle()
        found = [server.call("edit", prompt._replace(length=2)) for server in host.servers]
        admin.clear(host.options, ["host"], wait_s=0)
        found.append(host.servers[0].call("edit", prompt._replace(length=2)))
        if found != [3] * len(found):
            return f"an edit abandons {found} pages on each server, and with an empty RAM tier"

    soon(run, problem)


@at_rest
def every_tier_gives_hits_again(run):
    """The other rules would all hold for a cache that never hits."""
    [home, *others] = run.fleet.hosts
    patient, writer, split = home.servers

    def problem():
        prompt = Prompt("ann", next(UNUSED_CONVERSATIONS), 4)
        serve(writer, prompt)
        run.fleet.settle()
        found = [serve(split, prompt)]
        admin.clear(home.options, ["host"], wait_s=0)
        found += [serve(patient, prompt), *(serve(host.servers[0], prompt) for host in others)]
        if found != [(4, 0, 0), (0, 4, 0), (0, 0, 4), (0, 0, 4)][: len(found)]:
            return f"a new prompt gives {found} from RAM, the SSD and the remote"

    soon(run, problem)
