"""Records a prompt that a release's server stored on the SSD and in a remote folder.

The archive's name says which engine. The tiny model is the one in the sample of 0.1.0.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from record_store import SECRET
from samples import pack, unpack

from tests.support import hits
from tests.support.server import Folders, Server
from tests.support.vllm_server import VllmServer
from ucm.store import StoreOptions
from ucm.store.folders import private_root

PROMPT_TOKENS = 40
SALT = "a released salt"


def record(work, target):
    model = unpack("0.1.0", "sglang", work / "first") / "model"
    sample = work / "sample"
    (sample / "remote").mkdir(parents=True)
    env = {"UCM_REMOTE_URL": (sample / "remote").as_uri()}
    env |= {"UCM_SECRET": SECRET} if hasattr(StoreOptions, "secret") else {}
    new_server = VllmServer if target.name.startswith("vllm") else Server
    with Folders("8MiB", "8MiB") as folders, new_server(model, folders=folders, env=env) as server:
        ids, reply = hits.store(server, PROMPT_TOKENS, cache_salt=SALT)
        stored = {"prompt": ids, "salt": SALT, "ids": reply.output_ids, "logprobs": reply.logprobs}
        namespace = server.log.wait("CacheConfig")[0]["namespace"]
        assert server.stop() == 0
        shutil.copytree(private_root(folders.disk), sample / "disk")
    answers = {"disk": stored, "remote": stored, "namespace": namespace}
    (sample / "answers.json").write_text(json.dumps(answers))
    pack(sample, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), Path(sys.argv[1]))
