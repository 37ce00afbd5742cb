"""Real servers compute pages again, and act on what they find. tests/cache has the variants."""

import contextlib
import json
import textwrap

import pytest
from click.testing import CliRunner

from tests.support import hits, models
from tests.support.logs import wait_until
from tests.support.server import Folders
from tests.support.shared_servers import on
from tests.support.steering import name_anew
from tests.support.vllm_server import VllmServer
from ucm.cli.main import cli

# This changes pages before their checksums are made, so that the store cannot tell.
WHILE_STORING = """
import numpy as np
from ucm.cache.offloads import Offloads

def copy(offloads, job, moves, fence, copy=Offloads._copy, earlier=[], change=CHANGE, rank=RANK):
    copy(offloads, job, moves, fence)
    memory = np.frombuffer(offloads._shelves.store.memory, np.uint8)
    for move in moves:
        if (move.offsets >= 0).all() and rank in (None, offloads._events.ranks.tp_rank):
            places = move.offsets[..., None] + np.arange(move.layout.part_bytes)
            earlier.append(pages := memory[places])  # [pages, heads, bytes]
            # vLLM keeps K and V of a token side by side, and SGLang in two buffers.
            half = move.layout.starts[1] if move.layout.page_size > 1 else 16 * 4
            memory[places] = eval(change).reshape(pages.shape)

patch(Offloads, "_copy", copy)
"""
WRONG_PAGES = {
    "swapped_heads": "pages[:, ::-1]",
    "swapped_k_and_v": "pages.reshape(-1, 2, half)[:, ::-1]",
    "foreign_prefix": "np.concatenate([earlier[0][:-1], pages[-1:]])",
}
# A recheck does not restore this page, so no other rank notices it.
LAST_PAGE = "np.concatenate([pages[:-1], pages[-1:, ::-1]])"
OTHER_MODELS = {
    "rope_base": """
        frequencies = 1e5 ** -(torch.arange(8) / 8)
        angles = torch.outer(torch.arange(9000), frequencies)
        new = {"inv_freq": frequencies, "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], 1)}
        buffers = [(name.rpartition(".")[2], each) for name, each in model.named_buffers()]
        tensors = [(each, new[name][: len(each)]) for name, each in buffers if name in new]
    """,
    "other_weights": """
        tensors = [(p, p.roll(1, 0)) for name, p in model.named_parameters() if "2.mlp" in name]
    """,
}
SWAP = """
import torch

runner = worker.model_runner if "worker" in globals() else scheduler.tp_worker.model_runner
model = runner.model
exec(SOURCE)
assert tensors
runner.before = [(tensor, tensor.clone()) for tensor, _ in tensors]
for tensor, value in tensors:
    tensor.data.copy_(value)
"""


def inject_in_ranks(server, source, **variables):
    inject = server.inject_in_workers if isinstance(server, VllmServer) else server.inject
    inject(source, **variables)


@contextlib.contextmanager
def other_model(server, fault):
    """Writes to the model's tensors, of which neither the engine nor ucm is told."""
    inject_in_ranks(server, f"SOURCE = {textwrap.dedent(OTHER_MODELS[fault])!r}\n{SWAP}")
    yield
    inject_in_ranks(server, f"SOURCE = 'tensors = runner.before'\n{SWAP}")


def stored(server, count, change="pages", rank=None, tokens=hits.PROMPT):
    """Prompts that only ucm holds, each with its right answer."""
    inject_in_ranks(
        server, "from ucm.cache.offloads import Offloads; Offloads.kept = Offloads._copy"
    )
    inject_in_ranks(server, WHILE_STORING, CHANGE=change, RANK=rank)
    prompts = [models.prompt(tokens) for _ in range(count)]
    answers = [server.generate(prompt, 4).output_ids for prompt in prompts]
    inject_in_ranks(server, "from ucm.cache.offloads import Offloads as O; O._copy = O.kept")
    return list(zip(prompts, answers, strict=True))


def rechecked(server, prompt):
    """The reply, and what each rank says of it."""
    reply = server.generate(prompt, 4)
    lines = server.log.wait("CacheRecheck", request_id=reply.rid, count=server.tp)
    assert all(line.level == ("I" if line["equal"] else "E") for line in lines)
    return reply, [line["equal"] for line in sorted(lines, key=lambda line: line["tp_rank"])]


def restart(server, **options):
    server.detach()
    if not isinstance(server, VllmServer):
        name_anew(server)
    server.attach()
    server.reopen(UCM_RECHECK_RATE=1, **options)


def marks(server):
    def status(*flags):
        return CliRunner().invoke(cli, ["status", *flags], env=server.folders.env).stdout

    found = [each["failed_recheck"] for each in json.loads(status("--json"))["namespaces"]]
    assert status().count("has failed a recheck") == sum(found)
    return found


@on("tp2", "vllm_tp2", long=["tp1", "vllm_tp1", "old_tp1", "mla", "vllm_mla", "self_draft"])
def test_the_first_long_hit_after_a_start_is_rechecked(server, folders):
    if not server.version:
        server.reopen(folders=folders, UCM_RECHECK_RATE="auto")
    prompt = models.prompt(2072)
    expected = server.generate(prompt, 4)
    server.flush()
    reply, found = rechecked(server, prompt)

    assert found == [True] * server.tp
    assert (reply.external_tokens, reply.output_ids) == (2048, expected.output_ids)
    assert server.log.wait("CacheMatch", request_id=reply.rid)[0]["miss"] == "recheck"


@on("tp2", "vllm_tp2", long=["tp1", "vllm_tp1"])
def test_each_fault_is_caught_at_the_first_check(server):
    for fault in [*WRONG_PAGES, *OTHER_MODELS]:
        with Folders() as folders, contextlib.ExitStack() as stack:
            server.reopen(folders=folders, UCM_RECHECK_RATE=1)
            _, (prompt, _) = stored(server, 2, WRONG_PAGES.get(fault, "pages"))
            if fault in OTHER_MODELS:
                stack.enter_context(other_model(server, fault))
            assert rechecked(server, prompt)[1] == [False] * server.tp, fault
            stack.close()
            server.reset()


@on("tp2", "vllm_tp2")
def test_one_odd_prefix_is_dropped_and_the_rest_hit_again(server, folders):
    server.reopen(folders=folders, UCM_RECHECK_RATE=1)
    [(odd, right)] = stored(server, 1, LAST_PAGE, rank=1)
    sound = stored(server, 4)
    before = hits.metric(server, "ucm:recheck_mismatches_total")
    assert rechecked(server, odd)[1] == [True, False]
    wait_until(lambda: hits.metric(server, "ucm:recheck_mismatches_total") == before + 1, "a count")

    for prompt, answer in sound[:3]:
        server.flush()
        reply = server.generate(prompt, 4)
        assert (reply.cached_tokens, reply.output_ids) == (0, answer)
    server.log.wait_text("gives hits again")
    assert server.generate(sound[3][0], 4).external_tokens == hits.HIT - 16
    hits.leave_on_ssd_only(server)
    reply = server.generate(odd, 4)
    assert (reply.cached_tokens, reply.output_ids) == (0, right)
    assert marks(server) == [False]


@on("tp2", "vllm_tp2")
def test_a_wrong_namespace_is_left_and_a_restart_does_not_trust_it(server, folders):
    restart(server, folders=folders)
    first, *others = stored(server, 2, LAST_PAGE, rank=1)
    assert rechecked(server, first[0])[1] == [True, False]

    for _ in range(2):
        server.log = server.log.from_now()
        server.flush()
        reply = server.generate(others[0][0], 4)
        assert (reply.cached_tokens, reply.output_ids) == (0, others[0][1])
        server.log.wait("CacheRecheck", request_id=reply.rid, equal=False)
        server.generate(models.prompt(8), 1)
        server.log.wait_text("private ingredient=left")
        assert server.generate(first[0], 4).output_ids == first[1]
        server.flush()
        reply, found = rechecked(server, first[0])
        assert (reply.external_tokens, reply.output_ids, found) == (176, first[1], [True, True])
        assert marks(server).count(True) == 1
        restart(server)


@on("tp2", "vllm_tp2")
def test_wrong_kv_does_not_stay_on_the_device(server, folders):
    server.reopen(folders=folders, UCM_RECHECK_RATE=1)
    [(prompt, right)] = stored(server, 1, WRONG_PAGES["swapped_heads"])
    assert rechecked(server, prompt)[0].output_ids != right
    wait_until(lambda: server.generate(prompt, 4).output_ids == right, "the right answer", 20)


@pytest.mark.long
@on("sliding_window", "mamba", "vllm_window", "vllm_mamba")
def test_a_model_with_windows_or_states_agrees_with_itself(server):
    prompt = models.prompt(600)
    expected = server.generate(prompt, 4)
    server.flush()
    reply = server.generate(prompt, 4, rid="ucm-recheck-1")
    lines = server.log.wait("CacheRecheck", request_id=reply.rid, count=server.tp)
    assert all(line["equal"] for line in lines)
    assert reply.output_ids == expected.output_ids
