"""What the commands know of each engine: how to start its server, and how to speak to it.

`launch` and `client` hold what is common, and `sglang` and `vllm` the rest. Nothing here imports an
engine or torch.
"""

from ucm.cli.engines.client import Answer, Client, Connection, Refused, ServerInfo
from ucm.cli.engines.launch import Engine
from ucm.cli.engines.sglang import SGLANG
from ucm.cli.engines.vllm import VLLM

__all__ = [
    "ENGINES",
    "SGLANG",
    "VLLM",
    "Answer",
    "Client",
    "Connection",
    "Engine",
    "Refused",
    "ServerInfo",
    "connect",
]

ENGINES = {engine.name: engine for engine in (SGLANG, VLLM)}


def connect(connection: Connection) -> Client:
    """The client for the engine that answers. A gateway that names none counts as SGLang."""
    with connection.request("GET", "/v1/models") as response:
        owner = response.json()["data"][0].get("owned_by")
        return ENGINES.get(owner, SGLANG).client(connection)
