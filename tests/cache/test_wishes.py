import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucm.cache.base import read_wishes
from ucm.logger.logger import forget_repeats
from ucm.store.labels import MAX_KEEP_S, tenant_name, tenant_named, tenant_of


@pytest.mark.parametrize(
    ("params", "store", "keep_s", "warns"),
    [
        (None, True, 0, False),
        ({"other": 1, "ucm": None}, True, 0, False),
        ({"ucm": {"store": False, "keep_s": 60}}, False, 0, False),
        ({"lmcache.skip_save": True}, False, 0, False),
        ({"ucm": {"store": True, "keep_s": 0.5}}, True, 0.5, False),
        ({"ucm": {"keep_s": 10**400}}, True, MAX_KEEP_S, False),
        ({"ucm": {"keep_s": "secret"}}, True, 0, True),
        ({"ucm": {"keep_s": float("nan")}}, True, 0, True),
        ({"ucm": {"keep_s": -1}}, True, 0, True),
        ({"ucm": {"store": "secret"}}, False, 0, True),
        ({"ucm": {"store": None}}, False, 0, True),
        ({"ucm": {"secret": False}}, False, 0, True),
        ({"ucm": "secret"}, False, 0, True),
    ],
)
def test_a_wish_that_may_be_an_opt_out_stores_nothing(capsys, params, store, keep_s, warns):
    forget_repeats()
    wishes = read_wishes(params, None)
    said = capsys.readouterr().out
    assert (wishes.store, wishes.label.keep_s, bool(said)) == (store, keep_s, warns)
    assert "secret" not in said


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["ucm", "store", "keep_s"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=100, deadline=None)
@given(ANY, st.none() | st.text(st.characters()))
def test_whatever_a_client_sends_gives_a_label_that_the_store_takes(params, salt):
    tenant, keep_until_s, _ = read_wishes(params, salt).label.native()
    assert tenant_named(tenant_name(tenant, b"")) == tenant > 0 and 0 <= keep_until_s < 1 << 32


def test_a_salts_digest_never_changes():
    assert [tenant_name(tenant_of(salt), b"") for salt in (None, "", "alice")] == [
        *("default", "default"),
        "3e4f94f4a5ef",
    ]
