"""`ucm report` on what a real server wrote."""

import json

from click.testing import CliRunner

from tests.support.hits import HIT, PROMPT, store
from ucm.cli.main import cli


def test_a_hit_at_tp2_counts_once(tp2):
    rid = 'a "b"\n<c>'
    ids, _ = store(tp2)
    tp2.generate(ids, rid=rid)
    tp2.log.wait("CacheLoad", count=2)

    def report(*flags):
        result = CliRunner().invoke(cli, ["report", "--json", *flags], input=tp2.log.text)
        return json.loads(result.stdout)

    whole, story = report(), report("--request", rid)
    keys = ("requests", "total_tokens", "hit_external_tokens", "loads", "host_tokens")
    assert [whole[key] for key in keys] == [3, 3 * PROMPT, HIT, 1, HIT]
    assert [story[key] for key in keys] == [1, PROMPT, HIT, 1, HIT]
    assert [event["kind"] for event in story["events"]].count("load_completed") == 2
