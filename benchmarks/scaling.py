"""How well one driver feeds many executors, measured with envs that only sleep.

scripts/dev python benchmarks/scaling.py
"""

import functools
import statistics

from heats import Contestant, heat, spread
from records import kept, table

HORIZON, STEP_SECONDS = 10, 0.1
OURS = Contestant("flame-rl", "ours")
CASES = [("local", 64), ("ray", 16)]


def main():
    rows = []
    for backend, workers in CASES:
        work = {"horizon": HORIZON, "step_seconds": STEP_SECONDS}
        work |= {"backend": backend, "workers": workers}
        (runs,) = heat(f"sleeping {backend}", "sleeping", work, [OURS], 3, seconds=6).values()
        shares = [100 * rate * STEP_SECONDS / workers for rate in runs]
        work = {"backend": backend, "workers": 2, "seconds": 3}
        measure = functools.partial(OURS.run, "driver_cost", work)
        costs = [kept("speed", f"driver cost {backend} {run}", measure) for run in range(3)]
        cost, collecting = map(statistics.median, zip(*costs, strict=True))
        figures = f"{1000 * cost:.1f}", f"{1000 * collecting:.0f}", f"{collecting / cost:.0f}"
        rows.append([backend, workers, spread(shares), *figures])
    header = ["Back end", "Executors", "% of ideal", "Driver ms a group", "Executor ms a group"]
    print(table([*header, "Executors fed (estimate)"], rows))


if __name__ == "__main__":
    main()
