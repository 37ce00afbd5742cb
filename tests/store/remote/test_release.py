"""The objects of 0.1.0 and 0.2 hit as they are without a secret, and with one after migrating."""

import pytest

from tests.support.remotes import open_remote, with_remotes
from tests.support.remotes.hosts import KEYS, publish
from tests.support.stores import FORMAT, chain, content, restore
from ucm.store import Label, StoreError, TierCounts
from ucm.store.labels import Selection
from ucm.store.remote import admin
from ucm.store.remote.agent import Agent
from ucm.store.remote.link import stretch_of

ANN = Label(7)


def store_as_released(remote, new_host, keys, label):
    """tests/release has what the releases really wrote to a folder."""
    shelf = publish(new_host(None), keys)
    stretch = stretch_of(shelf, shelf.ids(keys), label.tenant)
    with shelf.pin(keys) as pins:
        for page, offsets in zip(stretch.ids, pins.offsets, strict=True):
            names = stretch.owner.names([page], stretch.parts)
            parts = [bytes(shelf.store.memory[at : at + FORMAT.stored_bytes]) for at in offsets]
            parts = [b"".join(parts)] if remote.url.startswith("s3") else parts
            for name, value in zip(names, parts, strict=False):
                remote.set(name, value)


def hits(remote, new_host, **changes):
    with new_host(remote, **changes) as store:
        return restore(store.shelf("ns", FORMAT), KEYS, label=ANN)[0]


def is_plain(remote, shelf):
    held = b"".join(map(remote.get, remote.names()))
    return any(content(shelf, key, 1)[:16] in held for key in KEYS)


@with_remotes("file", "s3")
def test_they_hit_beside_plain_ones_and_all_hit_after_a_migration(remote, new_host):
    plain = new_host(remote, secret="none")
    shelf = publish(plain, KEYS[40:], label=ANN)
    plain.close()
    # 0.1.0 knew of no tenants, and had only these two backends.
    first = Label() if remote.url.startswith(("file", "mooncake")) else ANN
    store_as_released(remote, new_host, KEYS[:20], first)
    store_as_released(remote, new_host, KEYS[20:40], ANN)
    sealed = new_host(remote)
    assert restore(sealed.shelf("ns", FORMAT), KEYS, label=ANN)[0] == TierCounts()
    assert hits(remote, new_host, secret="none") == TierCounts(remote=60)
    assert is_plain(remote, shelf)

    assert admin.migrate(sealed.options, False, print).dropped_objects == 0
    assert not is_plain(remote, shelf)
    assert hits(remote, new_host) == TierCounts(remote=60)
    assert admin.migrate(sealed.options, False, print) == (0, 0)


@with_remotes("file")
@pytest.mark.parametrize("killed_at", [("seal_copy", 5), ("delete", 1), ("delete", 3)])
def test_killing_a_migration_loses_nothing(remote, new_host, monkeypatch, killed_at):
    if killed_at == ("delete", 3) and not remote.url.startswith("file"):
        pytest.skip("only a folder lists so few objects in three batches")
    options = new_host(remote).options
    publish(new_host(remote), chain("sealed", 1))
    store_as_released(remote, new_host, KEYS, ANN)
    exchange, (method, left) = Agent._exchange, killed_at

    def killed_meanwhile(agent, message, timeout_s):
        nonlocal left
        if not agent._spec.options.is_server and str(message).count(f".{method}'"):
            left -= 1
            if not left:
                agent.kill("killed")
        return exchange(agent, message, timeout_s)

    monkeypatch.setattr(Agent, "_exchange", killed_meanwhile)
    with pytest.raises(StoreError, match="not fully migrated"):
        admin.migrate(options, False, print)
    assert admin.migrate(options, False, print).dropped_objects == 0
    assert hits(remote, new_host) == TierCounts(remote=60)


def test_a_clear_under_a_secret_erases_them_and_a_migration_drops_what_is_spoiled(new_host):
    with open_remote("file") as remote, new_host(remote) as store:
        publish(store, chain("sealed", 1), label=Label(8))
        store_as_released(remote, new_host, KEYS, ANN)
        remote.set(f"{'1' * 32}-0", bytes(100))
        assert admin.clear(store.options, Selection(tenant=ANN.tenant)) == (120, 1)
        assert admin.migrate(store.options, False, print) == (0, 1)
