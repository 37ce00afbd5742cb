"""Hit rates of the eviction policy beside LRU's, on the generated workloads. They are exact.

python -m benchmarks.eviction_workloads [--seed N]
"""

from __future__ import annotations

import argparse
from array import array

from tests.analysis.workloads import WORKLOADS
from ucm.analysis import _replay
from ucm.analysis.sizing import simulate

CAPACITIES_BLOCKS = (500, 2000, 6000, 20000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=100)
    seed = parser.parse_args().seed
    print("| Workload |", *(f"{capacity:,} blocks |" for capacity in CAPACITIES_BLOCKS))
    print("|---" * (1 + len(CAPACITIES_BLOCKS)) + "|")
    for name, workload in WORKLOADS.items():
        trace = _replay.Trace()
        for request in workload(seed):
            trace.add(array("Q", request))
        points = [simulate(trace, capacity, None) for capacity in CAPACITIES_BLOCKS]
        cells = (f"{100 * p.hit_rate:.1f} ({100 * p.lru_hit_rate:.1f}) |" for p in points)
        print(f"| `{name}` |", *cells)


if __name__ == "__main__":
    main()
