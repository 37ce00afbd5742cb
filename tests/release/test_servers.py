"""What a release's server stored hits in today's, started with the flags that its manual gave.

A miss here means that the fingerprint, the namespace, the page keys or a tier's format has changed.
"""

import json
import shutil
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests.release.output import assert_released_keys
from tests.release.samples import unpack
from tests.support import hits, models
from tests.support.logs import wait_until
from tests.support.server import Folders
from tests.support.shared_servers import ADMIN_KEY
from tests.support.steering import SteeredServer, name_anew
from tests.support.vllm_server import VllmServer, installed_vllm
from ucm.cli.main import cli
from ucm.logger.output import configure_from_environment
from ucm.store.folders import private_root

pytestmark = [
    pytest.mark.server,
    pytest.mark.skipif(models.DEVICE != "cpu", reason="the samples were computed on a CPU"),
]
LINKER = {
    "linker": "UcmDirectLinker",
    "linker_module_path": "ucm.integration.sglang.ucm_direct_linker",
    "linker_extra_config": {"host_size": "8MiB"},
}
CONNECTOR = {
    "kv_connector": "UCMConnector",
    "kv_connector_module_path": "ucm.integration.vllm.ucm_connector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"host_size": "8MiB"},
}
FLAGS = {
    "sglang": [
        "--enable-unified-cache-external-linker",
        *("--unified-cache-external-linker-backend", "dynamic"),
        *("--unified-cache-external-linker-config", json.dumps(LINKER)),
        *("--admin-api-key", ADMIN_KEY, "--served-model-name", "tiny"),
    ],
    "vllm": ["--kv-transfer-config", json.dumps(CONNECTOR)],
}
OLD_PAGES = {"UCM_OLD_PAGES_ENGINE": "1.0.1"}  # It computed the samples.
RELEASES = {"sglang": ["0.1.0", "0.2"], "vllm": ["0.2"]}


@pytest.fixture(scope="module", params=RELEASES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def released_model(engine, tmp_path_factory):
    """A server of the samples' model."""
    if engine == "vllm" and installed_vllm() != "0.35.0":
        pytest.skip("vLLM 0.35.0 computed the sample. `make test-long` runs this under it.")
    model = unpack("0.1.0", "sglang", tmp_path_factory.mktemp("sample")) / "model"
    new_server = VllmServer if engine == "vllm" else SteeredServer
    env = OLD_PAGES if engine == "sglang" else {}
    server = new_server(model, FLAGS[engine], switch="off", env=env)
    server.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    with server:
        yield server
    configure_from_environment()  # The commands redirect the log.


def ucm(server, *arguments, status=0):
    result = CliRunner().invoke(cli, [*arguments, "--json"], env=server.folders.env)
    assert result.exit_code == status, (result.output, result.exception)
    return json.loads(result.stdout)


def wait_for_served_names(server, expected):
    def names():
        return {each["id"]: each["served_name"] for each in ucm(server, "status")["namespaces"]}

    wait_until(lambda: names() == expected, names)


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_stored_pages_hit_and_give_the_same_answer(released_model, engine, tier, tmp_path):
    server = released_model
    for release in RELEASES[engine]:
        sample = unpack(release, engine, tmp_path / release)
        answers = json.loads((sample / "answers.json").read_text())
        stored = answers[tier]
        remote = (sample / "remote").as_uri() if tier == "remote" else "off"
        with Folders("8MiB", "8MiB") as folders:
            if tier == "disk":
                shutil.copytree(sample / "disk", private_root(folders.disk))
            server.reopen(folders=folders, UCM_REMOTE_URL=remote, UCM_SECRET="none")
            reply = server.generate(stored["prompt"], cache_salt=stored.get("salt"))
            expected = SimpleNamespace(output_ids=stored["ids"], logprobs=stored["logprobs"])
            hits.assert_restored(server, reply, expected, tier, tokens=32)
            # 0.1.0 noted no served name, so its namespace gains one.
            wait_for_served_names(server, {answers["namespace"]: "tiny"})
            server.reset()


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_old_pages_miss_without_their_engine_and_start_up_names_the_step(released_model, tmp_path):
    server, sample = released_model, unpack("0.2", "sglang", tmp_path)
    answers = json.loads((sample / "answers.json").read_text())
    prompt, salt = answers["disk"]["prompt"], answers["disk"]["salt"]
    with Folders("8MiB", "8MiB") as folders:
        shutil.copytree(sample / "disk", private_root(folders.disk))
        name_anew(server)
        server.reopen(folders=folders, UCM_OLD_PAGES_ENGINE="off")
        (hint,) = server.log.wait("CacheNamespace", kind="old_pages", level="W")
        assert hint["namespace"] == answers["namespace"]
        assert server.generate(prompt, cache_salt=salt).cached_tokens == 0

        name_anew(server)
        server.reopen(UCM_OLD_PAGES_ENGINE=hint["UCM_OLD_PAGES_ENGINE"])
        assert server.generate(prompt, cache_salt=salt).external_tokens == 32
        server.reset()


def test_the_commands_print_the_keys_that_they_did(released_model, tmp_path):
    server = released_model
    keys = "--url", server.url
    assert_released_keys("verify", ucm(server, "verify", *keys, "--admin-api-key", ADMIN_KEY, "-y"))
    lines = [{"prompt": "Hello"}, {"prompt": "refused", "temperature": "warm"}]
    (tmp_path / "prompts").write_text(json.dumps(lines))
    assert_released_keys("warm", ucm(server, "warm", *keys, str(tmp_path / "prompts"), status=1))

    def speeds():
        server.generate(models.prompt(40))  # vLLM notes its speeds only while it has work.
        return ucm(server, "status")["speeds"]

    assert_released_keys("status", {"speeds": wait_until(speeds, "the server's speeds")})
