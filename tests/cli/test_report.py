import gzip
import json
import random
import tracemalloc
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from xopen import xopen

from tests.analysis.sample_logs import LINES, line, load, match, shortened
from ucm.analysis import inputs
from ucm.analysis.logs import Summary
from ucm.analysis.report import Report
from ucm.cli.main import cli
from ucm.logger import escape

TEXT = "\n".join(LINES) + "\n"


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, status=0):
        content = "\n".join(content) if isinstance(content, list) else content
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        result = CliRunner().invoke(cli, ["report", "log", *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in flags else result.output

    return run


def test_a_request_counts_once_however_many_ranks_log_it(report):
    result = report(TEXT, "--json")
    expected = {
        **{"requests": 4, "total_tokens": 4600, "hit_hbm_tokens": 64, "hit_external_tokens": 2816},
        **{"loads": 2, "host_tokens": 1024, "disk_tokens": 1024, "remote_tokens": 768},
        "loaded_bytes": 2 * 2816 * 100,
        "load_ms": {"p50": 2, "p90": 8, "p99": 8, "max": 8},
        "stage_ms": {"p50": 40, "p90": 40, "p99": 40, "max": 40},
        "shortened_hits": {"timeout": 1},
    }
    assert {key: result[key] for key in expected} == expected
    replicas = [(r["dp_rank"], r["requests"], r["disk_tokens"]) for r in result["replicas"]]
    assert replicas == [(0, 3, 0), (1, 1, 1024)]
    assert [rank["load_ms"]["max"] for rank in result["ranks"]] == [2, 3, 8, 8]
    assert ["ucm", "2,816", "61.2%"] in [row.split() for row in report(TEXT).splitlines()]


def coloured(text):
    return "\x1b[32m" + text.replace("=", "\x1b[0m=\x1b[1;36m").replace("][I]", "][\x1b[2mI]")


WRAPPERS = {
    "kubectl": lambda text: f"[pod/sglang-0/server] 2026-03-01T08:00:00.000000001Z {text}",
    "compose": lambda text: f"\x1b[36mserver-1  |\x1b[0m {text}",
    "docker json": lambda text: json.dumps({"log": coloured(text) + "\n", "stream": "stdout"}),
    "escaped slashes": lambda text: json.dumps({"log": text}).replace("/", "\\/"),
    "journald": lambda text: f"Mar 01 08:00:00 node python[71]: {text}",
    "journald json": lambda text: json.dumps({"MESSAGE": list(coloured(text).encode())}),
    "syslog": lambda text: coloured(text).replace("\x1b", "#033"),
    "progress bar": lambda text: f"Loading: 50%|█████     |\r{text}\r",
    "a field more": lambda text: text.replace(" dp_rank=", " later=1 dp_rank="),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_lines_as_collectors_wrap_them(report, wrapper):
    wrapped = [WRAPPERS[wrapper](text) for text in LINES]
    assert report(wrapped, "--json") == report(LINES, "--json")
    assert report(wrapped, "--request", "a/b c") == report(LINES, "--request", "a/b c")


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT[:500].encode()) + gzip.compress(TEXT[500:].encode()),
        TEXT.encode("utf-16"),
        b"\0\xff\xfe" * 100 + TEXT.encode(),
    ],
    ids=["gzip", "utf-16", "binary"],
)
def test_files_and_standard_input_in_small_chunks(report, monkeypatch, content):
    expected = report(TEXT, "--json")
    monkeypatch.setattr(inputs, "CHUNK_BYTES", 33)
    assert report(content, "--json") == expected
    piped = CliRunner().invoke(cli, ["report", "--json"], input=content)
    assert json.loads(piped.stdout) == expected


def test_a_folder_with_a_file_for_each_rank(report, tmp_path):
    (tmp_path / "ranks").mkdir()
    for tp in (0, 1):
        own = [text for text in LINES if f"tp_rank={tp}" in text]
        (tmp_path / "ranks" / f"{1 - tp}.log").write_text("\n".join(own))
    assert report("", "ranks", "ranks/0.log", "--json") == report(TEXT, "--json")


def test_a_cut_line_never_gives_a_wrong_number(report):
    whole = match("cut", 1234, 56, 789)
    usable = whole.index("tp_rank=0") + len("tp_rank=0")
    for ending in ("\n", ""):
        for length in range(len(whole)):
            summary = Summary()
            summary.scan(f"{whole[:length]}{ending}{match('next', 1, 0, 0)}".encode())
            assert Report(summary).total.hits.total_tokens == (1235 if length >= usable else 1)
    assert "Skipped 1 line" in report([whole[: usable - 30], *LINES])
    assert report([whole[20:]], "--json")["requests"] == 1


def test_a_gzip_file_still_being_written_counts_as_far_as_it_goes(report):
    content = gzip.compress(TEXT.encode())[:-8]
    assert report(content, "--json") == report(TEXT, "--json")
    assert "cut short" in report(content)


@pytest.mark.parametrize("name", ["plain.gz", "packed.log", "packed.zst"])
def test_the_content_decides_how_a_file_is_read_and_not_its_name(report, tmp_path, name):
    with xopen(tmp_path / name, "w", threads=0, format="zst") as file:
        file.write(TEXT)
    if name.startswith("plain"):
        (tmp_path / name).write_text(TEXT)
    assert report("", name, "--json") == report(TEXT, "--json")


def test_rematches_are_not_requests_and_problems_are_counted_by_reason(report):
    lines = [
        match("r", 100, 0, 64),
        match("r", 100, 0, 64).replace("CacheMatch", "CacheRematch"),
        "[CacheMatch] lines are missing: this SGLang's requests are not as ucm expects",
        line("[CacheLoad] load_failed request_id=r reason=copy", tp=1),
        line("[CacheAudit] mismatch request_id=r pool=kv pages=4 wrong_pages=1"),
        shortened("r", "corrupt", after=" suppressed=7"),
    ]
    result = report(lines, "--json")
    assert (result["requests"], result["incomplete_lines"]) == (1, 0)
    assert (result["failed_loads"], result["audit_mismatches"]) == ({"copy": 1}, {"kv": 1})
    assert result["shortened_hits"] == {"corrupt": 1, "suppressed": 7}


def test_a_log_without_requests_says_why(report):
    assert "UCM_LOG_LEVEL" in report("nothing\n", "--html", "page.html")
    assert report("", "--json")["requests"] == 0


def test_one_request(report):
    lines = [*LINES, match("warmer", 5, 0, 0)]
    result = report(lines[::-1], "--request", "warm", "--json")
    assert [(e["kind"], e["fields"]["tp_rank"]) for e in result["events"]] == [
        ("CacheMatch", 0),
        ("load_completed", 1),
        ("load_completed", 0),
    ]
    assert (result["requests"], result["host_tokens"]) == (1, 896)
    assert "0 of 512 tokens into RAM: timeout" in report(lines, "--request", "late")
    assert "another namespace" in report(lines, "--request", "cold")
    assert report(lines, "--request", "a/b%20c") == report(lines, "--request", "a/b c")
    assert "not in these logs" in report(lines, "--request", "war", status=1)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


MARKUP = "</td><script>alert(1)</script><img/src/onerror>[bold]&amp;"


@pytest.mark.parametrize("token", [MARKUP, escape(MARKUP + '\n"\x1b')])
@pytest.mark.parametrize("one_request", [False, True])
def test_the_page_stands_alone_and_ids_stay_text(report, tmp_path, token, one_request):
    lines = [*LINES, match(token, 100, 0, 64), load(token, 64, load_ms=99)]
    flags = ["--request", token] if one_request else []
    assert token in report(lines, "--html", "page.html", *flags)
    page = Page((tmp_path / "page.html").read_text())
    assert token in page.text
    assert page.tags.count("svg") == (1 if one_request else 5)  # a bar for all and for each replica
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


def test_the_page_never_replaces_a_log(report, tmp_path):
    assert "also an input" in report(TEXT, "--html", "./log", status=2)
    assert (tmp_path / "log").read_text() == TEXT


def test_memory_is_flat_and_percentiles_are_close():
    generator = random.Random(1)
    times_ms = [round(generator.uniform(100, 9000), 3) for _ in range(24000)]
    lines = [
        f"{match(i, 9, 0, 4, at_s=i)}\n{load(i, 4, load_ms=ms)}" for i, ms in enumerate(times_ms)
    ]
    texts = ["\n".join(lines[at : at + 500]).encode() for at in range(0, len(lines), 500)]
    summary = Summary()
    for text in texts[:24]:
        summary.scan(text)
    tracemalloc.start()
    for text in texts[24:]:
        summary.scan(text)
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept_bytes < 700_000
    assert sum(step.requests for step in summary.timeline.steps.values()) == 24000
    times_ms.sort()
    exact = {"p50": times_ms[11999], "p90": times_ms[21599], "p99": times_ms[23759]}
    exact["max"] = times_ms[-1]
    assert Report(summary).total.load_ms.figures() == pytest.approx(exact, rel=0.005)


def ended(rid, total, hbm, external, miss, tenant="default", **where):
    return match(rid, total, hbm, external, after=f" tenant={tenant} miss={miss}", **where)


EXPLAINED = [
    ended("first", 1000, 0, 0, "new"),
    ended("short", 40, 0, 0, "complete"),
    ended("on-device", 1000, 960, 0, "complete"),
    ended("gone", 1000, 0, 128, "evicted", "012345678901"),
    *(load("gone", host=128, tp=tp, after=" saved_ms=1500.250") for tp in (0, 1)),
    ended("far", 1000, 0, 960, "complete", "012345678901", dp=1),
    load("far", remote=960, dp=1, after=" saved_ms=500.000"),
]


@pytest.mark.parametrize("takes_the_general_parser", [False, True])
def test_savings_misses_and_tenants_add_up_beside_lines_of_the_release(
    report, takes_the_general_parser
):
    lines = [*LINES, *EXPLAINED]
    if takes_the_general_parser:
        lines = [text.replace(" dp_rank=", " other=1 dp_rank=") for text in lines]
    result = report(lines, "--json")
    assert result["saved_seconds"] == 2.00025
    assert result["misses"] == {"complete": 3, "new": 1, "evicted": 1}
    tenants = [(t["tenant"], t["requests"], t["hit_rate"], t["misses"]) for t in result["tenants"]]
    assert tenants == [
        ("default", 3, 960 / 2040, {"new": 1, "complete": 2}),
        ("012345678901", 2, 1088 / 2000, {"evicted": 1, "complete": 1}),
    ]


def test_the_text_and_the_page_call_savings_an_estimate_and_advise_on_evictions(report, tmp_path):
    text = " ".join(report(EXPLAINED, "--html", "page.html").split())
    for shown in (text, (tmp_path / "page.html").read_text()):
        assert "saved an estimated 2 seconds" in shown
        assert "20% of requests ended their hit with miss=evicted. A larger tier would" in shown
        assert "012345678901" in shown
    assert "larger tier" not in report(EXPLAINED + EXPLAINED[:3] * 5)
    result = report(TEXT, "--json")
    assert (result["saved_seconds"], result["misses"], result["tenants"]) == (0, {}, [])
    assert "saved" not in report(TEXT)


@pytest.mark.parametrize(
    ("rid", "words"),
    [
        ("first", "No earlier request with this salt"),
        ("later", "(miss=new). The next page had not been stored. The request adds to an earlier"),
        ("short", "its 40 tokens are not more than one page"),
        ("on-device", "40 of 1,000 tokens were computed (miss=complete). No whole page was left"),
        ("gone", "The next page had been evicted. A larger tier would help"),
        ("gone", "saved an estimated 1500.250 ms"),
    ],
)
def test_a_request_is_told_why_it_missed(report, monkeypatch, rid, words):
    monkeypatch.setenv("COLUMNS", "300")
    lines = [*EXPLAINED, ended("later", 1000, 928, 0, "new")]
    assert words in " ".join(report(lines, "--request", rid).split())


def test_a_salt_for_each_request_costs_bounded_memory(report):
    lines = [ended("r", 100, 0, 0, "new", f"{number:012x}") for number in range(3000)]
    tenants = report(lines, "--json")["tenants"]
    assert (len(tenants), tenants[0]["tenant"], tenants[0]["requests"]) == (1001, "others", 2000)


@pytest.mark.parametrize(
    ("asked", "logged", "found"),
    [
        ("cmpl-ab", "cmpl-ab-0-9f8e7d6c", True),
        ("cmpl-ab-0-9f8e7d6c", "cmpl-ab-0-9f8e7d6c", True),
        ("chatcmpl-ab", "chatcmpl-ab-9f8e7d6c", True),
        ("chatcmpl-ab", "1_chatcmpl-ab-9f8e7d6c", True),
        ("resp_ab", "resp_ab_0-9f8e7d6c", True),
        ("embd-ab", "embd-ab-3-9f8e7d6c", True),
        ("embd-ab", "embd-ab-prompt-0-chunk-2-9f8e7d6c", True),
        ("mine", "chatcmpl-mine-9f8e7d6c", True),
        ("cmpl-a", "cmpl-ab-0-9f8e7d6c", False),
        ("turn", "turn-1", False),
        ("0", "r", False),
        ("", "r", False),
    ],
)
def test_a_request_is_found_by_the_id_of_its_reply(report, asked, logged, found):
    report([match(logged, 9, 0, 0)], "--request", asked, status=0 if found else 1)


def test_a_request_with_the_very_id_is_preferred(report):
    lines = [match("job-1-2", 5, 0, 0), match("job-1", 7, 0, 0), match("job-1-3", 9, 0, 0)]
    assert report(lines, "--request", "job-1", "--json")["total_tokens"] == 7


def test_a_reply_with_an_id_of_its_own_leads_to_its_request_in_a_file_or_a_pipe(report):
    lines = [*LINES, "[UC][I] [CacheReply] reply_id=msg_01 request_id=warm [1,1][routes.py:9,f]"]
    expected = report(LINES, "--request", "warm", "--json")
    assert report(lines, "--request", "msg_01", "--json") == expected
    piped = CliRunner().invoke(cli, ["report", "--request=msg_01", "--json"], "\n".join(lines))
    assert json.loads(piped.stdout) == expected


def broke(rid, after, abandoned, computed, lost_ms):
    fields = f" miss=diverged store=true abandoned_tokens={abandoned} lost_ms={lost_ms:.3f}"
    return match(rid, after + computed, after, 0, after=" tenant=default" + fields)


LATE = " miss=diverged store=true abandoned_tokens=2000 lost_ms=900.000 head_tokens=10000"


@pytest.mark.parametrize("takes_the_general_parser", [False, True])
def test_breaks_are_ranked_by_time_and_scattered_ones_in_ranges(report, takes_the_general_parser):
    lines = [
        *(broke(f"tools-{n}", 64, 1000 + n, 5000, 100) for n in range(5)),
        match("late", 92_100, 0, 80_000, after=LATE),
        *(broke(f"thought-{n}", 4096 + 64 * n, 3000, 100, 10) for n in range(20)),
    ]
    if takes_the_general_parser:
        lines = [text.replace(" dp_rank=", " other=1 dp_rank=") for text in lines]
    assert [tuple(place.values()) for place in report(lines, "--json")["breaks"]] == [
        (90_000, 90_000, 1, 2000, 2000, 0.9, "late"),
        (64, 64, 5, 5010, 5010, 0.5, "tools-4"),
        (4096, 5312, 20, 60_000, 2000, 0.2, "thought-9"),
    ]
    assert "4,096 to 5,312 20 2,000 0.2 seconds" in " ".join(report(lines).split())
    assert "abandoned 2000 stored tokens" in report(lines, "--request", "late")


def test_a_break_without_a_time_takes_the_speed_that_the_log_knows(report):
    def seconds(*lines):
        places = report([broke("a", 64, 500, 600, 0), *lines], "--json")["breaks"]
        return [place["lost_seconds"] for place in places]

    assert seconds() == [None]
    assert seconds(broke("b", 128, 100, 600, 200)) == [1.0, 0.2]
    assert seconds(load("c", 100, after=" saved_ms=400.000")) == [2.0]


def test_many_hits_that_end_at_one_place_are_pointed_out(report):
    stamped = [ended(f"r{n}", 9000 + n, 2048, 0, "new") for n in range(10)]
    assert "10 requests with miss=new ended their hit after 2,048 tokens" in report(stamped)
    growing = [ended(f"r{n}", 9000 + 64 * n, 8900 + 64 * n, 0, "new") for n in range(50)]
    assert "timestamp" not in report(growing)


def dropped(tier, reason, pages):
    return f"[UC][W] [CacheDrop] tier={tier} reason={reason} pages={pages} [1,1][drops.py:9,f]"


def test_every_dropped_page_is_counted(report):
    lines = [*LINES, *[dropped("host", "queue_full", 93)] * 2, dropped("disk", "too_slow", 7)]
    pages = report(lines, "--json")["dropped_pages"]
    assert pages == {"host": {"queue_full": 186}, "disk": {"too_slow": 7}}
    assert "host RAM queue_full 186" in " ".join(report(lines).split())


def test_each_server_is_shown_and_their_sum(report, tmp_path):
    files = {
        "a.log": LINES[:5],
        "a.log.1": LINES[5:],
        "b.log": [*EXPLAINED, dropped("host", "stalled", 4)],
        "ucm-pod-3-71.log": [match("x", 100, 0, 64), load("x", 64)],
        "ucm-pod-3-72.log": [match("y", 100, 0, 0, dp=1)],
        "worker.log": [load("x", 64, tp=1)],  # the second host of one replica
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    result = report("", *files, "--json")
    figures = ("server", "requests", "loads", "dropped_pages")
    assert [[server[name] for name in figures] for server in result["servers"]] == [
        ["a.log", 4, 2, {}],
        ["b.log", 5, 2, {"host": {"stalled": 4}}],
        ["ucm-pod-3", 2, 1, {}],
    ]
    assert (result["requests"], result["loads"], len(result["replicas"])) == (11, 5, 6)
    assert result["loaded_bytes"] == sum(server["loaded_bytes"] for server in result["servers"])
    text = " ".join(report("", *files).split())
    assert "11 requests on 3 servers" in text and "b.log 5 4,040 " in text and "All 11 " in text
    assert "Its lines are in b.log." in report("", *files, "--request", "gone")
    assert report("", "a.log", "a.log.1", "--json") == report(TEXT, "--json")
