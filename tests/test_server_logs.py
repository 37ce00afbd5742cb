"""The guard that fails a server test for an error in ucm's log."""

import pytest

from tests.support import logs

FAULT = "ucm failed in a lookup and goes on without it: TypeError()"
FAILED = "[CacheLoad] load_failed request_id=r reason=pages_lost dp_rank=0 attn_dp_rank=0 tp_rank=0"


@pytest.mark.parametrize(
    ("look", "unexpected"),
    [
        (lambda log: log.events(), [FAULT, FAILED]),
        (lambda log: log.events(level="W"), [FAULT, FAILED]),
        (lambda log: log.wait("CacheLoad", kind="load_failed"), [FAULT]),
        (lambda log: log.from_now().expect_errors("a lookup"), [FAILED]),
        (lambda log: log.events(level="E"), []),
    ],
)
def test_only_an_error_that_the_test_has_looked_for_passes(look, unexpected, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "UNEXPECTED_ERRORS", [])
    lines = [("E", FAULT), ("W", "slow"), ("E", FAILED), ("E", "ucm failed: injected into it")]
    log = logs.Log(tmp_path / "log")
    stamp = "[2026-01-01 00:00:00.000000][UC]"
    log.path.write_text("".join(f"{stamp}[{level}] {text} [1,1][a.py]\n" for level, text in lines))
    look(log)
    log.audit()
    assert unexpected == logs.UNEXPECTED_ERRORS
