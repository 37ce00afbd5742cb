"""The chain from a body to a scheduler, on an app that stands for routes yet to be written."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI, Request, WebSocket
from fastapi.testclient import TestClient
from pydantic import BaseModel
from starlette.routing import Router

from ucm.integration import routes
from ucm.store.labels import tenant_of

NO, YES = {"ucm": {"store": False}}, {"ucm": {"store": True}}


class Strict(BaseModel, extra="forbid"):
    prompt: str = ""


class Rendered(BaseModel):
    kv_transfer_params: dict | None = None


def stamp():
    return routes.stamp({}, None)


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(Router, "__call__", Router.__call__)
    monkeypatch.setattr(routes, "_serves_http", False)
    routes.install()
    app = FastAPI()
    app.state.engine_client = None

    @app.post("/strict")
    async def strict(body: Strict):
        return stamp()

    @app.post("/raw")
    async def raw(request: Request):
        return {"body": (await request.body()).decode("latin1")} | stamp()

    @app.post("/thread")
    async def thread(body: Strict):
        with ThreadPoolExecutor(1) as pool:
            return await asyncio.wrap_future(pool.submit(stamp))

    @app.post("/render")
    async def render(body: Rendered):
        return body

    @app.websocket("/socket")
    async def socket(websocket: WebSocket):
        await websocket.accept()
        await websocket.receive_json()
        await websocket.send_json(stamp())

    return TestClient(app)


@pytest.mark.parametrize(
    ("fields", "store", "keep_s", "salt"),
    [
        ({}, True, 0, None),
        ({"cache_salt": "a", "custom_params": {"ucm": {"keep_s": 9}}}, True, 9, "a"),
        ({"custom_params": YES, "kv_transfer_params": NO}, False, 0, None),
        ({"sampling_params": {"custom_params": NO}}, False, 0, None),
        ({"custom_params": {"lmcache.skip_save": True}}, False, 0, None),
        ({"custom_params": json.dumps(NO)}, False, 0, None),
        ({"store": False, "custom_params": {"ucm": {"keep_s": 0}}}, False, 0, None),
        ({"store": "false"}, False, 0, None),
        ({"store": False, "kv_transfer_params": YES}, True, 0, None),
        ({"store": True, "custom_params": NO}, False, 0, None),
        ({"store": None, "custom_params": None, "cache_salt": ""}, True, 0, None),
        ({"cache_salt": ["a", "b"]}, False, 0, None),
        ({"cache_salt": 7}, False, 0, None),
    ],
)
def test_a_route_that_knows_none_of_the_fields_carries_them(client, fields, store, keep_s, salt):
    reply = client.post("/strict", json={"prompt": "p"} | fields).json()
    assert reply == {"store": store, "keep_s": keep_s, "salt": salt}
    wishes = routes.wishes_of(reply, None, None)
    assert (wishes.store, wishes.label.tenant) == (store, tenant_of(salt))


def test_what_breaks_the_chain_stores_nothing(client):
    assert client.post("/raw", json={}).json()["store"]
    for body in (b"[]", b"{", b'{"a": NaN}', "{}".encode("utf-16"), b'{"store":' + b"[" * 100_000):
        reply = client.post("/raw", content=body).json()
        assert (reply["store"], reply["body"]) == (False, body.decode("latin1"))
    assert not client.post("/raw", files={"file": b"{}"}).json()["store"]
    assert not client.post("/thread", json={}).json()["store"]
    with client.websocket_connect("/socket") as socket:
        socket.send_json({})
        assert not socket.receive_json()["store"]


def test_another_front_end_must_show_that_it_carries_wishes():
    stored = [routes.wishes_of(None, params, "a").store for params in (None, {"a": 1}, NO, YES)]
    assert stored == [False, False, False, True]


def test_a_rendered_request_keeps_an_opt_out(client):
    body = {"custom_params": NO, "kv_transfer_params": {"other": 1}}
    assert client.post("/render", json=body).json() == {"kv_transfer_params": {"other": 1} | NO}


def test_a_programs_own_app_is_left_alone(client):
    del client.app.state.engine_client
    assert client.post("/thread", json={}).json()["store"]
    assert not routes.stamp({"kv_transfer_params": NO}, None)["store"]
