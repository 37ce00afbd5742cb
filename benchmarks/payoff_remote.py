"""Whether a server waits for a remote folder only when that beats recomputing.

support/payoff.py has the method.
"""

from benchmarks.support.payoff import measure
from benchmarks.support.results import Row


def run(long: bool) -> list[Row]:
    return measure("remote", long)
