"""How well one driver feeds many executors, measured with envs that only sleep.

scripts/dev python benchmarks/scaling.py
"""

import statistics

from heats import Contestant, heat, spread
from records import table

HORIZON, STEP_SECONDS = 10, 0.1
CASES = [("local", 64), ("ray", 16)]


def main():
    rows = []
    for backend, workers in CASES:
        work = {"horizon": HORIZON, "step_seconds": STEP_SECONDS, "seconds": 6}
        work |= {"backend": backend, "workers": workers}
        runs = heat(f"sleeping {backend}", "sleeping", work, [Contestant("ours", "ours")], 3)[
            "ours"
        ]
        shares = [100 * rate * STEP_SECONDS / workers for rate in runs]
        work = {"backend": backend, "workers": 2, "seconds": 3}
        costs = heat(f"driver cost {backend}", "driver_cost", work, [Contestant("ours", "ours")], 3)
        cost, collecting = (statistics.median(run[key] for run in costs["ours"]) for key in (0, 1))
        figures = f"{1000 * cost:.1f}", f"{1000 * collecting:.0f}", f"{collecting / cost:.0f}"
        rows.append([backend, workers, spread(shares), *figures])
    header = ["Back end", "Executors", "% of ideal", "Driver ms a group", "Executor ms a group"]
    print(table([*header, "Executors fed (estimate)"], rows))


if __name__ == "__main__":
    main()
