"""What SGLang gains by computing the head of a prefix while its tail is read from a remote folder.

support/payoff.py has the method.
"""

from benchmarks.support.payoff import measure
from benchmarks.support.results import Row


def run(long: bool) -> list[Row]:
    return measure("remote", long)
