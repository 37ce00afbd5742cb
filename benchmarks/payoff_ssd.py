"""What SGLang gains by computing the head of a prefix while the SSD reads its tail.

support/payoff.py has the method.
"""

from benchmarks.support.payoff import measure
from benchmarks.support.results import Row


def run(long: bool) -> list[Row]:
    return measure("disk", long)
