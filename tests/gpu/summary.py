"""Judges saved results: each case, each target, and the run as a whole."""

import operator
import statistics
from dataclasses import dataclass
from functools import partial

from tests.gpu.results import FAILED, NOT_RUN, PASSED, RUNNING, Outcome

INCOMPLETE = "incomplete"
REHEARSAL = "REHEARSAL on the CPU: no GPU was used, and no figure says anything about one"
COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Target:
    """`measure(summary)` raises LookupError if a case that it needs has not passed."""

    name: str
    measure: object
    comparison: str
    bound: float
    form: str = ".2f"

    def judge(self, summary):
        """The value as text, and "met", "MISSED" or "not measured"."""
        try:
            value = self.measure(summary)
        except LookupError:
            return "", "not measured"
        is_met = COMPARISONS[self.comparison](value, self.bound)
        return format(value, self.form), "met" if is_met else "MISSED"

    @property
    def goal(self):
        return f"{self.comparison} {self.bound:{self.form}}"


class Summary:
    def __init__(self, steps):
        """`steps` are `StepResults`. One without outcomes has not been run."""
        self.outcomes = {
            f"{results.step}/{name}".rstrip("/"): outcome
            for results in steps
            for name, outcome in (results.outcomes or {"": Outcome()}).items()
        }
        self.stamp = next((results.stamp for results in steps if results.stamp), {})
        self.is_rehearsal = bool(self.stamp.get("rehearsal"))

    def figures(self, case):
        if self.outcomes[case].status != PASSED:
            raise LookupError(case)
        return self.outcomes[case].figures

    def first_token_ms(self, step, source, tokens=None):
        """The median after a prefix of `tokens`, by default the longest.

        A peer and recomputing get their best figure of any server, so ucm is never flattered.
        """
        tokens = tokens or max(self.prefixes(step), key=int)
        passed = [
            outcome.figures[tokens]
            for name, outcome in self.outcomes.items()
            if name.startswith(f"{step}/") and outcome.status == PASSED
        ]
        return sorted(statistics.median(each[source]) for each in passed if source in each)[0]

    def prefixes(self, step):
        return [name for name in self.figures(f"{step}/ucm") if name.isdigit()]

    def status(self, chosen=()):
        """FAILED, INCOMPLETE or PASSED, for the `chosen` steps and cases or for everything."""
        statuses = {
            outcome.status
            for name, outcome in self.outcomes.items()
            if not chosen or any(_covers(choice, name) for choice in chosen)
        }
        is_unknown = any(not any(_covers(each, name) for name in self.outcomes) for each in chosen)
        if is_unknown or (not chosen and self._count("not measured")):
            statuses.add(NOT_RUN)
        if statuses & {FAILED, RUNNING}:
            return FAILED
        return PASSED if statuses == {PASSED} else INCOMPLETE

    def verdict(self):
        if self.is_rehearsal:
            return f"rehearsal {self.status()}"
        missed = self._count("MISSED")
        return self.status() + (f", and {missed} of {len(TARGETS)} targets MISSED" * bool(missed))

    def _count(self, verdict):
        return sum(target.judge(self)[1] == verdict for target in TARGETS)

    def lines(self):
        lines = [REHEARSAL] if self.is_rehearsal else []
        for name, each in self.outcomes.items():
            paths = f"[{', '.join(each.copy_paths)}] " if each.copy_paths else ""
            lines.append(f"{name:<44} {each.status:<8}{each.seconds:4.0f} s  {paths}{each.detail}")
        lines.append("")
        for target in TARGETS:
            value, verdict = target.judge(self)
            verdict = "rehearsed" if self.is_rehearsal and value else verdict
            lines.append(f"{target.name:<56} {value:>7}  {target.goal:<15} {verdict}")
        return [*lines, "", f"gpu-check: {self.verdict()}"]


def _covers(choice, name):
    """A failure of the step as a whole, such as a crash, counts for each of its cases."""
    step = choice.partition("/")[0]
    return name in (choice, step, f"{step}/process") or name.startswith(f"{choice}/")


def _of_contiguous(case, direction, summary):
    ways = summary.figures(case)[direction]
    return ways["ucm"]["bytes_per_s"] / ways["contiguous"]["bytes_per_s"]


def _decode_slowdown(direction, summary):
    rates = summary.figures("first-token/ucm")["decode_tokens_per_s"]
    return statistics.median(rates["alone"]) / statistics.median(rates[direction]) - 1


def _burst_slowdown(summary):
    times_ms = summary.figures("bare/burst")
    if not times_ms["beside_ms"]:
        raise LookupError("the burst ended before a decode step began")
    return statistics.mean(times_ms["beside_ms"]) / statistics.mean(times_ms["alone_ms"]) - 1


def _bare_speedup(summary):
    figures = summary.figures("bare/first-token")
    times_ms = figures[max(figures, key=int)]
    return statistics.median(times_ms["recompute"]) / statistics.median(times_ms["ucm from RAM"])


def _of_reserve(summary):
    figures = summary.figures("scale/tier")
    return figures["first_process"]["device_bytes"] / figures["reserved_device_bytes"]


def _first_token_ratio(step, source, reference, summary):
    return summary.first_token_ms(step, source) / summary.first_token_ms(step, reference)


def mixed_ratio(engine, speed, summary):
    times_ms = summary.figures(f"mixed/{engine.lower()}")[speed]
    computed, loaded, mixed = (statistics.median(times_ms[way]) for way in MIXED_WAYS)
    return mixed / min(computed, loaded)


# Each engine's step, and the name of its own offloading.
ENGINES = {
    "SGLang": ("first-token", "HiCache"),
    "vLLM": ("vllm-first-token", "OffloadingConnector"),
}
MIXED_WAYS = ("computed", "loaded", "mixed")
COPY_CASES = {"bandwidth/tp1": "TP 1", "bandwidth/tp8": "TP 8", "scale/tier": "large tier"}
DIRECTIONS = ("load", "offload")
TARGETS = [
    *(
        Target(
            f"{direction.title()} speed over a contiguous copy, {label}",
            partial(_of_contiguous, case, direction),
            *("at least", 0.9),
        )
        for case, label in COPY_CASES.items()
        for direction in DIRECTIONS
    ),
    Target("Device memory of the large tier over ucm's estimate", _of_reserve, "at most", 1),
    *(
        Target(
            f"Slow-down of decoding beside {direction}s",
            partial(_decode_slowdown, direction),
            *("under", 0.03, ".1%"),
        )
        for direction in DIRECTIONS
    ),
    *(
        Target(
            f"{engine}: first token from RAM over {peer}'s",
            partial(_first_token_ratio, step, "ucm from RAM", f"{peer} from RAM"),
            *("at most", 1),
        )
        for engine, (step, peer) in ENGINES.items()
    ),
    *(
        Target(
            f"{engine}: recompute over the first token from RAM",
            partial(_first_token_ratio, step, "recompute", "ucm from RAM"),
            *("at least", 10),
        )
        for engine, (step, _) in ENGINES.items()
    ),
    Target("The same without an engine", _bare_speedup, "at least", 10),
    *(
        Target(
            f"{engine}: a mixed hit over loading or computing alone",
            partial(mixed_ratio, engine, "1"),
            *("at most", 0.65),
        )
        for engine in ENGINES
    ),
    Target("Slow-down of decoding beside a burst of hits", _burst_slowdown, "under", 0.03, ".1%"),
]
