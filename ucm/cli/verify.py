"""`ucm verify`: proves on a live server that an external hit happens and changes nothing."""

import http
import random
import sys
from dataclasses import dataclass
from typing import Any

import click

from ucm.cli import common
from ucm.cli.common import BadUsage, Failure
from ucm.cli.engines import Answer, Client, Connection, Refused, ServerInfo, connect

_NEW_TOKENS = 16
# Just over a multiple of every usual page size, so that nearly all of the prompt can be cached.
_PROMPT_TOKENS = 1032
# Every vocabulary has these, and none uses them to stand for images.
_TOKEN_IDS = range(110, 500)
# Other requests in the batch change the rounding of 16-bit logits, but not by this much.
_MAX_LOGPROB_DRIFT = 0.5


@dataclass(frozen=True)
class Trial:
    """One prompt on one replica: computed, hit on the device, then rechecked, then restored."""

    dp_rank: int
    cold: Answer
    device: Answer
    rechecked: Answer
    restored: Answer

    @property
    def recheck(self) -> str:
        """A recheck shortens its hit, and a server whose recheck fails takes no further one."""
        if self.rechecked.external_tokens and not self.restored.external_tokens:
            return "differs"
        is_shorter = self.rechecked.external_tokens < self.restored.external_tokens
        return "same" if is_shorter else "unknown"

    @property
    def drift(self) -> float:
        """The largest change of a log-probability, up to the first token that differs."""
        drift = 0.0
        for step, pair in enumerate(
            zip(self.device.logprobs, self.restored.logprobs, strict=False)
        ):
            # A log-probability that is not a number arrives as null.
            drift = max(drift, float("inf") if None in pair else abs(pair[0] - pair[1]))
            if self.device.output_ids[step] != self.restored.output_ids[step]:
                break
        return drift

    @property
    def same_output(self) -> bool:
        same_ids = self.restored.output_ids == self.device.output_ids
        return same_ids and self.drift <= _MAX_LOGPROB_DRIFT

    @property
    def problem(self) -> str | None:
        if self.restored.external_tokens and not self.same_output:
            return _why_different(self)
        if not self.device.device_tokens:
            return (
                "The prompt was not cached even on the device. It may be shorter than a page "
                "(raise --tokens), or other traffic evicted it at once."
            )
        if self.restored.device_tokens:
            return "The device cache still held the prompt after the flush. Try again when idle."
        if self.recheck == "differs":
            return (
                "The server has stopped taking hits, as it does when a page that it computes again "
                "differs from the stored one. Its log has the [CacheRecheck] line."
            )
        if not self.restored.external_tokens:
            return (
                "Nothing was restored. The server's log says why: the weights may still be being "
                "fingerprinted, a weight update may have suspended caching, a recheck may have "
                "failed, or the store was bypassed or is too small (see `ucm status`). "
                "To see what happened to the request, "
                f"run `ucm report LOG --request {self.restored.request_id}`."
            )
        return None


def _why_different(trial: Trial) -> str:
    advice = "Start the server with UCM_AUDIT_RATE=1 to check every load, and run `ucm check`."
    if trial.device.logprobs and trial.drift <= _MAX_LOGPROB_DRIFT:
        return (
            "The output differs from a device hit's, where two tokens were nearly tied. Other "
            f"requests in the batch can cause that, so try again when idle. If it stays: {advice}"
        )
    return f"The output differs from a device hit's: the restored KV looks wrong. {advice}"


@click.command("verify")
@click.option("--url", required=True, help="The server, as in http://127.0.0.1:30000.")
@click.option(
    "--api-key",
    envvar=["SGLANG_API_KEY", "VLLM_API_KEY"],
    show_envvar=True,
    help="The server's key.",
)
@click.option(
    "--admin-api-key",
    envvar="SGLANG_ADMIN_API_KEY",
    show_envvar=True,
    help="SGLang's admin key, for the flush.",
)
@click.option(
    "--tokens",
    type=click.IntRange(min=2),
    help=f"The prompt's length. By default {_PROMPT_TOKENS}, or what the server takes.",
)
@click.option(
    "--timeout",
    "timeout_s",
    type=click.FloatRange(min=0, min_open=True, max=86400),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="The limit for each request. The flush waits half as long for the server to be idle.",
)
@click.option("--yes", "-y", is_flag=True, help="Flush the device cache without asking.")
@common.json_option
def command(
    url: str,
    api_key: str | None,
    admin_api_key: str | None,
    tokens: int | None,
    timeout_s: float,
    yes: bool,
    as_json: bool,
) -> None:
    """Prove on a live server that an external hit happens and gives the same output.

    This sends a new random prompt to every replica twice, and then twice more, each time after a
    flush of the device cache. The third time, the server computes the last page again and compares
    it with the stored one. The fourth time, ucm must restore it all. The output must equal that of
    the hit on the device, with log-probabilities within 0.5. The flush affects everyone who uses
    the server, so a script needs --yes. ucm itself drops nothing.

    Give the address of one SGLang or vLLM server, and not of a router. vLLM needs
    VLLM_SERVER_DEV_MODE=1. It must also be idle and run without --disable-log-stats, because its
    hits are read from /metrics.
    """
    connection = Connection(url, timeout_s, api_key, admin_api_key)
    info, error = None, None
    trials: list[Trial] = []
    try:
        client = connect(connection)
        has_ucm = client.has_ucm()
        info = client.server_info()
        if not has_ucm:
            raise Failure(
                "ucm is not switched on in this server. Install ucm-linker beside the engine, and "
                "start it with ENABLE_UCM_PATCH=1 or by `ucm serve`."
            )
        client.require_verifiable()
        length = _prompt_length(info, tokens)
        if not yes:
            what = f"flush the device cache of {connection.url} ({info.model})"
            common.confirm(what, " Its users' next requests will be slower.")
        trials = _run(client, info.replicas, length)
    except Failure as failure:
        if not as_json:
            raise
        error = failure.message
    ok = error is None and not any(trial.problem for trial in trials)
    if as_json:
        common.print_json({"ok": ok, "error": error, **_as_json(connection.url, info, trials)})
    elif info:
        _show(connection.url, info, trials, ok)
    sys.exit(0 if ok else 1)


def _prompt_length(info: ServerInfo, asked: int | None) -> int:
    room = (info.max_prompt_tokens or sys.maxsize) - 2 * _NEW_TOKENS
    if asked is not None and asked > room:
        raise BadUsage(f"--tokens: this server has room for {room:,} at most.")
    return asked or max(2, min(_PROMPT_TOKENS, room))


def _run(client: Client, replicas: int, length: int) -> list[Trial]:
    prompts = [random.SystemRandom().choices(_TOKEN_IDS, k=length) for _ in range(replicas)]
    logprobs = True

    def send(rank: int, recheck: bool = False) -> Answer:
        nonlocal logprobs
        dp_rank = rank if replicas > 1 else None
        try:
            return client.generate(
                prompts[rank], _NEW_TOKENS, dp_rank=dp_rank, logprobs=logprobs, recheck=recheck
            )
        except Refused as error:
            if not logprobs or error.status != http.HTTPStatus.BAD_REQUEST:
                raise
            logprobs = False  # Some kinds of speculative decoding refuse to give them.
            return send(rank, recheck)

    with common.progress("Verifying") as update:
        answers: list[Answer] = []
        for step in ("cold", "device", "rechecked", "restored"):
            if step in ("rechecked", "restored"):
                client.flush()
            for rank in range(replicas):
                answers.append(send(rank, recheck=step == "rechecked"))
                update(len(answers), 4 * replicas)
    return [Trial(rank, *answers[rank::replicas]) for rank in range(replicas)]


def _as_json(url: str, info: ServerInfo | None, trials: list[Trial]) -> dict[str, Any]:
    replicas = [
        {
            "dp_rank": trial.dp_rank,
            "ok": trial.problem is None,
            "problem": trial.problem,
            "request_id": trial.restored.request_id,
            "total_tokens": trial.restored.prompt_tokens,
            "hit_external_tokens": trial.restored.external_tokens,
            "same_output": trial.same_output,
            "recheck": trial.recheck,
            "cold_ttft_ms": round(trial.cold.first_token_ms, 3),
            "device_ttft_ms": round(trial.device.first_token_ms, 3),
            "external_ttft_ms": round(trial.restored.first_token_ms, 3),
        }
        for trial in trials
    ]
    server = {"model": info and info.model, "tp_size": info and info.tp_size}
    return {"url": url, **server, "replicas": replicas}


def _show(url: str, info: ServerInfo, trials: list[Trial], ok: bool) -> None:
    console = common.console()
    console.print(f"{url}: {info.model}, TP {info.tp_size}, DP {len(trials)}\n")
    times = (">Cold ms", ">Device hit ms", ">External hit ms")
    table = common.table(">Replica", ">Prompt", ">Restored", *times, "Output", "Recheck", "Result")
    for trial in trials:
        table.add_row(
            str(trial.dp_rank),
            f"{trial.restored.prompt_tokens:,}",
            f"{trial.restored.external_tokens:,}",
            *(f"{one.first_token_ms:,.0f}" for one in (trial.cold, trial.device, trial.restored)),
            "same" if trial.same_output else "differs",
            trial.recheck,
            "FAILED" if trial.problem else "ok",
        )
    console.print(table)
    console.print()
    for trial in trials:
        if trial.problem:
            console.print(f"Replica {trial.dp_rank}: {trial.problem}")
    if ok:
        console.print("Verified: ucm restored the prefix, and the output equals a device hit's.")
