"""What can happen. An action does it to the real fleet, and tells the model.

It draws all its choices from `run.rng`, and never lets a result decide what it draws. So a seed
always gives the same steps, although the servers' threads may answer them differently.
"""

import contextlib
import shutil
import threading

from tests.simulation import rules
from tests.simulation.model import CONVERSATIONS, MOST_PAGES, SALTS, TTL_S, Prompt, Request, State
from tests.support import faults
from tests.support.hints import envelope, fetch, release, retain
from ucm.cache.rechecks import HEARINGS
from ucm.cli.clear import Job
from ucm.config.settings import RECHECK_ID
from ucm.store import admin, usage
from ucm.store.journal import Journal
from ucm.store.labels import Selection, tenant_of
from ucm.store.remote import admin as remote_admin
from ucm.store.remote.deletions import remote_digests

WEIGHTS = {}
_PATIENCE_S = 0.15


def action(weight):
    def register(function):
        WEIGHTS[function] = weight
        return function

    return register


# Requests


def _arrive(run, server=None, prompt=None, hints=()):
    rng = run.rng
    length = rng.choice([MOST_PAGES, rng.randint(1, MOST_PAGES)])
    prompt = prompt or Prompt(rng.choice(SALTS), rng.randrange(CONVERSATIONS), length)
    number = next(run.numbers)
    rid = f"r{number}" if number % 5 else f"{RECHECK_ID}{number}"  # A false alarm logs an error.
    request = Request(rid, server or rng.choice(run.fleet.servers), prompt)
    keep_s = rng.choice([0, 0, 0, 3600])
    run.note(f"{request.rid} arrives at {request.server} with {prompt}, keep_s={keep_s}, {hints}")
    run.model.requests.append(request)
    request.server.call("arrive", request.rid, prompt, keep_s, hints and envelope(*hints))
    return request


def _admit(run, request):
    server, rid, prompt = request.server, request.rid, request.prompt
    if request.state is State.PROMISED:
        hit, tiers = server.call("admit", rid, prompt, request.hit)
    else:
        server.call("wait", rid, prompt, _PATIENCE_S)
        receipt = server.call("receipt", prompt)
        assert not receipt["is_whole"] or run.model.longest_hit(prompt) == prompt.length, receipt
        hit, tiers = server.call("admit", rid, prompt)
        rules.check_hit(run, prompt, hit)
    run.note(f"{rid} is admitted with {hit} pages: {tiers}")
    assert tiers is not None or not hit, "a pinned hit could not be claimed"
    request.state, request.hit = State.ADMITTED, hit
    run.model.use(prompt.pages[:hit])


def _load(run, request):
    pages = request.prompt.pages[: request.hit]
    wrong = request.server.call("load", request.rid, pages) if pages else set()
    run.note(f"{request.rid} loads" + (", which fails" if wrong is None else ""))
    if wrong is None:  # A worker looks the pages up again, and so misses those that have gone.
        assert request.server.is_split, "a claimed hit did not load"
        request.hit = 0
    assert not wrong, f"the pages {wrong} were loaded with wrong bytes"
    request.state = State.RUNNING


def _offload(run, request):
    run.note(f"{request.rid} offloads the pages from {request.hit}")
    run.model.store(request)
    run.model.requests.remove(request)
    request.server.call("offload", request.rid, request.prompt, request.hit)


def _abort(run, request):
    run.note(f"{request.rid} is aborted")
    run.model.requests.remove(request)
    request.server.call("abort", request.rid)


def _drop(run, request):
    run.note(f"{request.rid} queues for some steps, and its engine forgets it")
    request.server.call("poll", request.rid)
    request.server.call("step", 3)
    request.state = State.DROPPED


def _serve(run, request):
    _admit(run, request)
    _load(run, request)
    _offload(run, request)


def _some(run, *states):
    """One request in any of these states, or none."""
    requests = run.model.in_state(*states)
    return run.rng.sample(requests, min(len(requests), 1))


@action(30)
def serve(run):
    _serve(run, _arrive(run))


@action(10)
def mix(run):
    """A request computes its head while its tail is read. Half of them find nothing in RAM."""
    rng, server = run.rng, run.rng.choice(run.fleet.servers)
    prompt = Prompt(rng.choice(SALTS), rng.randrange(CONVERSATIONS), MOST_PAGES)
    chunks = [(rng.randint(1, 5), rng.choice([0, 0, 0, 1, 9])) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.5:
        _empty(
            run, server.host, rng.choice([["host"], ["host", "disk"]][: 1 + bool(run.fleet.remote)])
        )
    request = Request(f"r{next(run.numbers)}", server, prompt, State.RUNNING)
    loaded, wrong, end = server.call("mix", request.rid, prompt, chunks, _PATIENCE_S)
    run.note(f"{request.rid} at {server} has {prompt} in the chunks {chunks}, and loads {loaded}")
    assert not wrong, f"the pages {wrong} were loaded with wrong bytes"
    rules.check_tail(run, prompt, loaded, chunks)
    run.model.store(request)
    server.call("offload", request.rid, prompt, end)


@action(12)
def arrive(run):
    _arrive(run)


@action(5)
def edit(run):
    """A turn leaves its conversation. What is deleted or has expired cannot be abandoned."""
    rng = run.rng
    whole = Prompt(rng.choice(SALTS), rng.randrange(CONVERSATIONS), MOST_PAGES)
    kept, server = whole._replace(length=rng.randint(1, MOST_PAGES)), rng.choice(run.fleet.servers)
    pages = server.call("edit", kept)
    run.note(f"a turn on {server} goes on from {kept}, and abandons {pages} pages")
    stored = run.model.idle_s.keys() >= set(whole.pages[kept.length : kept.length + pages])
    assert stored and kept.length + pages <= MOST_PAGES, "those pages are not stored"


@action(6)
def lease(run):
    """All tenants use the same few names. The request stays in the queue."""
    hints = [release(run.rng.choice("ab")), retain(run.rng.choice("ab"), 600)]
    _arrive(run, hints=run.rng.sample(hints, run.rng.randint(1, 2)))


@action(5)
def hint_fetch(run):
    """One request names another conversation's pages. A stranger's hint gets none of them."""
    rng, server = run.rng, run.rng.choice(run.fleet.servers)
    wanted = Prompt(rng.choice(SALTS), rng.randrange(CONVERSATIONS), MOST_PAGES)
    own = Prompt(rng.choice([wanted.salt, *SALTS]), rng.randrange(CONVERSATIONS), 1)
    request = _arrive(run, server, own, [fetch(wanted.pages)])
    _serve(run, request)
    if rng.random() < 0.5:  # Otherwise it runs on amid whatever comes next.
        run.fleet.settle()
        pages = server.call("fetched", request.rid)
        rules.check_hit(run, wanted, pages)
        assert own.salt == wanted.salt or not pages, "a hint has reached another tenant's pages"


@action(2)
def rush(run):
    """Each server of a host gets a deep queue at once. Most of those requests leave again."""
    servers = run.rng.choice(run.fleet.hosts).servers
    prompts = [Prompt(salt, n, MOST_PAGES) for salt in SALTS for n in range(CONVERSATIONS)]
    run.rng.shuffle(prompts)
    queue = [_arrive(run, servers[n % len(servers)], prompt) for n, prompt in enumerate(prompts)]
    run.fleet.settle()
    step(run)
    run.check(rules.AFTER_EACH_STEP)
    for request in queue[3:]:
        _abort(run, request)


@action(20)
def advance(run):
    """One request takes the next step of its way."""
    for request in _some(run, State.WAITING, State.PROMISED, State.ADMITTED, State.RUNNING):
        {State.ADMITTED: _load, State.RUNNING: _offload}.get(request.state, _admit)(run, request)


@action(3)
def promise(run):
    for request in _some(run, State.WAITING):
        request.server.call("poll", request.rid)
        request.hit = request.server.call("promise", request.rid, request.prompt)
        request.state = State.PROMISED
        run.note(f"{request.rid} is promised {request.hit} pages")
        rules.check_hit(run, request.prompt, request.hit)


@action(10)
def step(run):
    """Every scheduler polls its queue, and runs some steps."""
    for request in run.model.in_state(State.WAITING):
        request.server.call("poll", request.rid)
    for server in run.fleet.servers:
        server.call("step", 3)


@action(5)
def abort(run):
    for request in _some(run, State.WAITING, State.PROMISED, State.ADMITTED):
        _abort(run, request)


@action(5)
def drop(run):
    _drop(run, _arrive(run))


# Operators and time


@contextlib.contextmanager
def _stalls_end_meanwhile(run):
    """A command waits for a server's stalled upkeep, so the stall has to end while it runs."""
    stalled = [tier for tier in run.fleet.tiers if (tier.fault or "").startswith("stalled")]
    timers = [threading.Timer(0.02, tier.set_fault, [None]) for tier in stalled]
    for timer in timers:
        timer.start()
    try:
        yield
    finally:
        for timer in timers:
            timer.join()


@action(2)
def clear(run):
    """One `ucm clear` on one host, for one tenant or for all."""
    salts = run.rng.choice([*([salt] for salt in SALTS), *([salt] for salt in SALTS), SALTS])
    selection = Selection(tenant=tenant_of(salts[0]) if len(salts) == 1 else None)
    fleet, host = run.fleet, run.rng.choice(run.fleet.hosts)
    run.note(f"the tenants {salts} are cleared on host {host}, while {fleet.down} are down")
    if fleet.remote and fleet.remote.fault == "unmounted":
        fleet.remote.set_fault(None)
    job = Job(host.options, ["host", "disk", "remote"][: 3 if fleet.remote else 2])
    with _stalls_end_meanwhile(run):
        job.delete(selection)
    assert not job.failures
    if fleet.remote:
        _await_journals(run)
    run.model.clear(salts)


def _await_journals(run):
    """Until the remote and all tiers that are up have applied the same deletions."""
    fleet = run.fleet
    fleet.settle()
    folders = [folder for host in fleet.hosts for folder in usage.tier_folders(host.options)]

    def problem():
        run.clock.advance(0.1)  # The hosts merge every two seconds.
        copies = [Journal(folder).entries for folder in folders]
        digests = remote_digests(remote.records)
        if any(copy.pending or copy.digests != digests for copy in copies):
            return "a deletion has not reached every tier"

    with remote_admin.visit(fleet.hosts[0].options) as remote:
        rules.soon(run, problem)
    fleet.settle()  # A host takes a moment to withdraw an upload that was under way.


@action(5)
def empty_tiers(run):
    """A host loses its pages in RAM, or in both its tiers, so that they must come from below."""
    host = run.rng.choice(run.fleet.hosts)
    _empty(
        run, host, run.rng.choice([["host"], ["host", "disk"] if run.fleet.remote else ["host"]])
    )


def _empty(run, host, tiers):
    run.note(f"host {host} empties {tiers}")
    with _stalls_end_meanwhile(run):
        admin.clear(host.options, tiers, wait_s=0)


@action(1.5)
def resize(run):
    """Pages move between a host's files. Its servers finish that, amid whatever comes next."""
    host, mib = run.rng.choice(run.fleet.hosts), run.rng.choice([1, 2, 8])
    run.note(f"the SSD tier of {host} is resized to {mib} MiB")
    with _stalls_end_meanwhile(run):
        admin.resize(host.options, mib << 20, wait_s=0)


@action(4)
def pass_minutes(run):
    _pass_time(run, 120)


@action(1)
def pass_days(run):
    """The remote also counts a read or a late upload as a use, so there a whole TTL passes."""
    for server in run.fleet.servers:
        server.call("drain")
    if run.fleet.remote:
        for request in run.model.in_state(State.WAITING):
            _abort(run, request)
        pass_minutes(run)
        run.fleet.settle()
        run.check(rules.AFTER_EACH_STEP)
    _pass_time(run, TTL_S * run.rng.choice([1.1, 1.1 if run.fleet.remote else 0.6]))


def _pass_time(run, seconds):
    run.note(f"{seconds:.0f} s pass")
    if run.fleet.remote and seconds > TTL_S:
        run.fleet.remote.age(seconds)
    run.clock.advance(seconds)
    run.model.pass_time(seconds)
    for server in run.fleet.servers:
        server.call("step")


# Faults


@action(5)
def break_tier(run):
    tier = run.rng.choice(run.fleet.tiers)
    fault = run.rng.choice(tier.FAULTS)
    run.note(f"{tier} is {fault}")
    tier.set_fault(fault)


@action(1.5)
def slow_spell(run):
    """A tier is slow for long enough that a server stops waiting for it, and its clients leave."""
    rng, host, remote = run.rng, run.fleet.hosts[0], run.fleet.remote
    server, tier = rng.choice(host.servers[1:]), remote or host
    prompts = [
        Prompt(rng.choice(SALTS), n, MOST_PAGES - 4) for n in rng.sample(range(CONVERSATIONS), 3)
    ]
    run.fleet.settle()
    run.note(f"{tier} is slow")
    tier.set_fault("slow" if remote else "slow-reads")
    for lost in (["host", "disk"], ["host"]):
        _empty(run, host, lost)
        for prompt in prompts:
            _serve(run, _arrive(run, server, prompt))
        server.call("flush_ssd")
    _empty(run, host, ["host"])
    for prompt in prompts:
        request = _arrive(run, server, prompt._replace(length=MOST_PAGES))
        server.call("wait", request.rid, request.prompt, _PATIENCE_S)
        request.is_hurried = True
        rng.choice([_abort, _drop])(run, request)
    run.fleet.mend()
    rng.choice([clear, pass_minutes])(run)


@action(2)
def mend(run):
    run.fleet.mend()


@action(0.5)
def corrupt_ssd(run):
    host = run.rng.choice(run.fleet.hosts)
    run.note(f"every page on the SSD of {host} has a bit flipped")
    with contextlib.suppress(FileNotFoundError, IndexError):  # The files change meanwhile.
        faults.flip_bits(host.ssd)


@action(1.5)
def store_wrong_kv(run):
    """Once a recheck has caught it, a server never takes it again, from RAM or from below."""
    server = run.rng.choice(run.fleet.servers)
    sound, odd = (Prompt("bob", next(rules.UNUSED_CONVERSATIONS), 3) for _ in range(2))

    def hits_again():
        return any(server.call("serve", "sound", sound)[0] for _ in range(HEARINGS + 2))

    run.fleet.settle()
    if not hits_again():  # Waiting requests may have pinned all of its tenant's room.
        return
    server.call("serve", "odd", odd, True)
    hit, alarm = server.call("serve", f"{RECHECK_ID}odd", odd)
    run.note(f"{server} stores wrong KV, then hits {hit} pages of it, with the alarm {alarm}")
    assert alarm == "EVICT" or hit < 2, "a recheck has missed it"
    if alarm == "EVICT":
        assert server.call("serve", "sound", sound)[0] == 0, "it hits while in doubt"
        hits_again()
        run.fleet.settle()
        _empty(run, server.host, ["host"])
        assert server.call("serve", "again-odd", odd) == (0, "NONE")


@action(1)
def restart(run):
    """A server is killed in the middle of a read and an offload, or is stopped in good order."""
    server, is_killed = run.rng.choice(run.fleet.servers), run.rng.random() < 0.75
    _serve(run, _arrive(run, server))
    _arrive(run, server)
    run.note(f"{server} is {'killed' if is_killed else 'stopped'}, and starts again")
    with _stalls_end_meanwhile(run):
        if not is_killed:
            server.call("close")
        server.kill()
        run.model.lose(server)
        server.start()


@action(0.3)
def reboot(run):
    host = run.rng.choice(run.fleet.hosts)
    run.note(f"host {host} loses power")
    for server in host.servers:
        server.kill()
        run.model.lose(server)
    host.set_fault(None)
    for folder in host.ram.iterdir():
        shutil.rmtree(folder)
    for server in host.servers:
        server.start()


@action(1)
def downtime(run):
    """A host misses a deletion, or those that are down come back."""
    fleet = run.fleet
    if fleet.down or not fleet.remote:
        return _come_back(run)
    host = run.rng.choice(fleet.hosts[1:])
    run.note(f"host {host} goes down")
    host.set_fault(None)
    for server in host.servers:
        server.kill()
        run.model.lose(server)
        fleet.servers.remove(server)
    fleet.hosts.remove(host), fleet.down.append(host)
    clear(run)


def _come_back(run):
    """A host can learn what it has missed only from a remote that works, and knows of it."""
    while run.fleet.down:
        _await_journals(run)
        run.fleet.hosts.append(host := run.fleet.down.pop())
        run.note(f"host {host} comes back")
        for server in host.servers:
            server.start()
            run.fleet.servers.append(server)
        for salt in SALTS:
            _serve(run, _arrive(run, server, Prompt(salt, 0, MOST_PAGES)))


@action(0.5)
def roll_back(run):
    """The remote returns to a snapshot from before a deletion."""
    if remote := run.fleet.remote:
        remote.set_fault(None)
        snapshot = remote.snapshot()
        clear(run)
        run.note("the remote rolls back")
        remote.roll_back(snapshot)


# The end of a stretch


def come_to_rest(run):
    """All faults and requests end."""
    _come_back(run)
    for request in run.model.in_state(*(state for state in State if state is not State.DROPPED)):
        _abort(run, request)
    run.fleet.settle()
    _pass_time(run, 2 * 3600)  # The remote is swept for expired pages once an hour.
    run.check(rules.AFTER_EACH_STEP + rules.AT_REST)


def warm_up(run):
    """Stores every conversation once, so that there is something to lose from the first step on."""
    for conversation in range(CONVERSATIONS):
        for salt in SALTS:
            _serve(run, _arrive(run, prompt=Prompt(salt, conversation, MOST_PAGES)))
    run.fleet.settle()
