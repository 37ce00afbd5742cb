"""Walks every route that a server lists, with an opt-out in each spelling and with a salt.

Whatever id the reply has must lead `ucm report` to the request.

A route that is neither in `BODIES` nor in `COMPUTES_NOTHING` fails the walk, so a new route
must be tried here before it counts as supported.
"""

import json
import re
import secrets

import pytest
from click.testing import CliRunner

from tests.e2e.test_tenants import settled
from tests.support.logs import wait_until
from tests.support.server import OLD_SGLANG
from tests.support.shared_servers import on
from tests.support.stores import options_of
from ucm.cli.main import cli
from ucm.store import admin

PROMPT = "<prompt>"
OPT_OUTS = (
    {"custom_params": {"ucm": {"store": False}}},
    {"kv_transfer_params": {"ucm": {"store": False}}},
    {"store": False},
)

_MESSAGES = [{"role": "user", "content": PROMPT}]
_CHAT = {"messages": _MESSAGES, "max_tokens": 2}
_TEXT = {"prompt": PROMPT, "max_tokens": 2}
_RERANK = {"query": PROMPT, "documents": ["a"]}
_SCORE = {"query": PROMPT, "items": ["a"], "label_token_ids": [65]}
_CHOICE = {"type": "choice"}
_NAMES, _VALUES = ([{key: "x"}, {key: "y"}] for key in ("name", "value"))
_ID_FIELDS = ("id", "request_id")
_OLLAMA = {"stream": False, "options": {"num_predict": 2}}

# Each route's bodies. A server refuses those that are for the other engine or for another model.
GENERATING = {
    "/generate": [{"text": PROMPT, "sampling_params": {"max_new_tokens": 2, "n": 2}}],
    "/v1/completions": [_TEXT, _TEXT | {"use_beam_search": True, "n": 2}, _TEXT | {"stream": True}],
    "/v1/chat/completions": [_CHAT | {"n": 2}, _CHAT | {"use_beam_search": True, "n": 2}],
    "/v1/chat/completions/batch": [_CHAT | {"messages": [_MESSAGES]}],
    "/v1/responses": [{"input": PROMPT, "max_output_tokens": 16}],
    "/v1/messages": [_CHAT, _CHAT | {"stream": True}],
    "/cohere/v2/chat": [_CHAT],
    "/api/chat": [_OLLAMA | {"messages": _MESSAGES}],
    "/api/generate": [_OLLAMA | {"prompt": PROMPT}],
    "/invocations": [_CHAT],
    "/vertex_generate": [
        {"instances": [{"text": PROMPT}], "parameters": {"sampling_params": {"max_new_tokens": 2}}}
    ],
    "/inference/v1/generate": [{"token_ids": "<ids>", "sampling_params": {"max_tokens": 2}}],
    "/generative_scoring": [_SCORE],
    "/v1/decisions": [
        {"input": PROMPT, "questions": [_CHOICE | {"id": "a", "question": "?", "options": _NAMES}]},
        {"input": PROMPT, "questions": [_CHOICE | {"instructions": "?", "choices": _VALUES}]},
    ],
    "/v1/systemone": [
        {"state": PROMPT, "questions": {"a": _CHOICE | {"criteria": {"x": "x", "y": "y"}}}}
    ],
    "/v1/audio/transcriptions": [],  # An upload stores nothing: tests/integration/test_routes.py.
}
POOLING = {
    "/encode": [{"text": PROMPT}],
    "/v2/embed": [{"texts": [PROMPT]}],
    **dict.fromkeys(("/v1/embeddings", "/pooling", "/v1/classify"), ({"input": PROMPT},)),
    "/classify": [{"text": PROMPT}, {"input": PROMPT}],
    **dict.fromkeys(("/score", "/v1/score"), (_SCORE, {"queries": PROMPT, "documents": ["a"]})),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), (_RERANK,)),
}
BODIES = GENERATING | POOLING
COMPUTES_NOTHING = re.compile(
    r"weight|lora_adapter|tokenize|render$|count_tokens|_profile|cache|checkpoint|elastic_ep|corpus"
    r"|expert_distribution|memory_occupation|_session|abort_request|/cancel|fault_tolerance"
    r"|^/(set_internal_state|set_trace_level|freeze_gc|slow_down|pd_role_switch|configure_logging"
    r"|parse_function_call|separate_reasoning|pause_generation|continue_generation|api/show|ping"
    r"|collective_rpc|sleep|wake_up|pause|resume)$"
)


def send(server, route, body, fields):
    """With a prompt of its own. Returns the request's [CacheMatch] lines, or None if refused."""
    prompt, log = secrets.token_hex(40), server.log.from_now()
    model = server.get("/v1/models").json()["data"][0]["id"]
    text = json.dumps({"model": model} | body | fields).replace(PROMPT, prompt)
    response = server.post(route, json.loads(text.replace('"<ids>"', str(list(prompt.encode())))))
    if not response.ok:
        return print(route, response.status_code, response.text[:300])
    wait_until(lambda: log.events("CacheMatch"), f"a [CacheMatch] line from {route}", 20)
    if "cache_salt" in fields and (reply_id := _id_in(response)):
        report = ["report", "--request", reply_id]
        wait_until(lambda: not CliRunner().invoke(cli, report, log.text).exit_code, reply_id, 20)
    return log.events("CacheMatch")


def _id_in(response):
    """The first of a stream, or of a batch."""
    answer = json.loads(re.search(r"[\[{].*", response.text)[0])
    answer = answer[0] if isinstance(answer, list) else answer
    places = (answer, answer.get("meta_info"), answer.get("message"), answer.get("response"))
    ids = (each.get(name) for each in places if isinstance(each, dict) for name in _ID_FIELDS)
    return next(filter(None, ids), None)


def walk(server, bodies=BODIES):
    """Returns the routes that served. Asking SGLang's embedding server for text would stop it."""
    paths = server.get("/openapi.json").json()["paths"]
    listed = {path for path, methods in paths.items() if methods.keys() & {"post", "put"}}
    assert [path for path in listed - BODIES.keys() if not COMPUTES_NOTHING.search(path)] == []
    salt, served, refused = {"cache_salt": "8f1c0a7e52d94b36"}, [], []
    for route in sorted(listed & bodies.keys()):
        for body in bodies[route]:
            results = [send(server, route, body, each) for each in OPT_OUTS]
            if any(results):
                assert [{m["store"] for m in each or ()} for each in results] == [{"false"}] * 3
                served.append((route, body))
            else:
                refused.append((route, body))
    assert settled(server).host.pages == 0

    def pages():
        return admin.status(options_of(server.folders)).host.pages

    tenants = set()
    for route, body in served:
        before, matches = pages(), send(server, route, body, salt)
        assert {each["store"] for each in matches} == {"true"}, route
        tenants |= {str(each["tenant"]) for each in matches}
        wait_until(lambda least=before + 4: pages() >= least, f"the pages of {route}", 20)
    assert len(tenants) == len(settled(server).tenants) == 1 and tenants != {"default"}
    assert not [route for route, body in refused if send(server, route, body, {})], "for a wish"
    return {route for route, _ in served}


@on("tp1", "vllm_tp1", long=["old_tp1"])
def test_wishes_and_salts_hold_on_every_route(server):
    served = walk(server)
    assert {"/v1/responses", "/v1/messages", "/invocations"} < served
    assert served & {"/v1/score", "/generative_scoring"}


def test_they_hold_on_sglangs_embedding_routes(new_server):
    server = new_server(flags=["--is-embedding"])
    assert {"/encode", "/v1/embeddings", "/v1/score", "/v1/rerank"} <= walk(server, POOLING)
    # The salt also keeps the pages apart, although SGLang has no field for it here.
    for salt, hit_tokens in (("a", 0), ("b", 0), ("a", 96)):
        server.flush()
        (match,) = send(server, "/v1/embeddings", {"input": "x" * 100}, {"cache_salt": salt})
        assert match["hit_external_tokens"] == hit_tokens


@pytest.mark.long
def test_they_hold_on_the_embedding_routes_of_tokenizer_workers(new_server):
    flags = ["--is-embedding", "--tokenizer-worker-num", "2"]
    server = new_server(flags=flags, version=OLD_SGLANG, start_by="python")
    assert {"/encode", "/v1/embeddings"} <= walk(server, POOLING)


@pytest.mark.long
def test_they_hold_on_vllms_pooling_routes(new_vllm):
    server = new_vllm(flags=["--runner", "pooling", "--convert", "embed", "--no-async-scheduling"])
    assert {"/pooling", "/v1/embeddings", "/score", "/rerank"} <= walk(server, POOLING)
