"""flame eval"""

import functools
import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import flame_rl
from flame_rl.cli import options
from flame_rl.errors import InputError

_UNSEEN_SEED = 1_000_003


def evaluate(
    run: Annotated[Path, typer.Argument(help="A run folder, or a policy file with --env.")],
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many.")] = 10,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="Default: the run's eval_env, or its env.")
    ] = None,
    wrappers: options.Wrappers = None,
    checkpoint: options.Checkpoint = None,
    seed: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="S", help="Picks the episodes. Default: none that the run saw."
        ),
    ] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Sample actions, instead of acting deterministically.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every return, as JSON.")] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record the first episode, as MP4 or GIF.")
    ] = None,
    allow_imports: options.AllowImports = False,
    assignments: options.Assignments = None,
    workers: options.Workers = None,
    backend: options.Backend = None,
    address: options.Address = None,
) -> None:
    """Play fresh episodes with a stored policy, and report their returns."""
    from flame_rl.storage import checkpoints, policies
    from flame_rl.training.parsing import parse
    from flame_rl.training.stored_env import task_of
    from flame_rl.viz.video import prepare, record

    agents = policies.read(checkpoints.choose(run, checkpoint)).get("agents", {})
    how = {"episodes": episodes, "seed": seed, "deterministic": not sample}
    given = options.keywords(assignments, env=env, wrappers=wrappers or None, **how)
    given.setdefault("seed", _unseen_seed(run.expanduser()))
    env, settings = task_of(run.expanduser(), given, allow_imports, True, checkpoint)
    if video:
        prepare(env, video)
    policy = _players(run, checkpoint, agents, allow_imports)
    seed = parse("seed", settings["seed"], int, 0)
    judged = policy
    if isinstance(policy, dict):  # One that acts at random is no part of the mean.
        judged = {agent: each if each._weights else None for agent, each in policy.items()}
    result = flame_rl.evaluate(
        judged, env, **settings, workers=workers, backend=backend, address=address
    )
    returns = [x for x in result.returns.tolist() if not math.isnan(x)]
    if not returns:
        raise InputError("No episode was played to its end, so there is no score. Fix the env.")
    played = {agent: x[x == x] for agent, x in result.agent_returns.items()}  # Less the NaNs.
    means = {agent: float(returns.mean()) for agent, returns in played.items() if len(returns)}
    if as_json:
        report = {
            "env": env,
            "episodes": len(returns),
            "seed": seed,
            "return_mean": result.mean,
            "return_std": result.std,
            "returns": [None if math.isnan(x) else x for x in result.returns.tolist()],
            "lengths": result.lengths.tolist(),
        }
        by_agent = {"agent_return_means": means} if means else {}
        rate = {} if result.success_rate is None else {"success_rate": result.success_rate}
        print(json.dumps(report | by_agent | rate))
    else:
        print(
            f"{env}: mean return {result.mean:,.2f} over "
            f"{len(returns)} {'episode' if len(returns) == 1 else 'episodes'} "
            f"(standard deviation {result.std:,.2f}, from {min(returns):,.2f} to "
            f"{max(returns):,.2f}; mean length {result.lengths.mean():,.1f})"
            + ("" if result.success_rate is None else f", success rate {result.success_rate:.1%}")
        )
        for agent, mean in means.items():
            print(f"  {agent}: {mean:,.2f}")
    if video:
        steps = record(policy, env, video, settings, seed, not sample)
        print(f"The video of {steps:,} steps is in {video}", file=sys.stderr if as_json else None)


def _unseen_seed(run: Path) -> int:
    """The same for all runs, but for one whose own evaluations chose its best policy with it."""
    from flame_rl.storage.files import CONFIG
    from flame_rl.storage.run_folder import read_config

    is_taken = (run / CONFIG).exists() and read_config(run).get("seed") == _UNSEEN_SEED
    return _UNSEEN_SEED + 1 if is_taken else _UNSEEN_SEED


def _players(run: Path, checkpoint: str | None, agents: dict[str, str], allow_imports: bool) -> Any:
    """The run's policy, or with many agents the policy of each."""
    load = functools.partial(flame_rl.load_policy, run, checkpoint, allow_imports=allow_imports)
    loaded = {name: load(name=name) for name in set(agents.values())}
    return {agent: loaded[name] for agent, name in agents.items()} or load()
