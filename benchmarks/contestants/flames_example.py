"""The collection of Flame's own examples/rl/basic, on flamepy's Runner, with no learning."""

import contextlib
import functools
import shutil
import sys
import time
from pathlib import Path

import cloudpickle
import psutil
from protocol import rate, serve

# The node's Python has the example's requirements already, so none is installed.
PROJECT = """
[project]
name = "example"
version = "0"
[tool.setuptools]
py-modules = ["main", "model"]
"""


@contextlib.contextmanager
def started(example):
    """A function that collects that many episodes with an untrained policy, and counts steps."""
    for name in ("main.py", "model.py"):
        shutil.copy(Path(example, name), name)
    Path("pyproject.toml").write_text(PROJECT)
    sys.path.insert(0, "")
    import main
    from flamepy.runner import Runner

    cloudpickle.register_pickle_by_value(main)  # As when it is the script.
    policy = main.create_policy(main.ENV_CONFIGS["cartpole"])
    with Runner(f"example-{time.time_ns()}") as runner:
        service = runner.service(functools.partial(main.collect_episode, env_name="cartpole"))

        def collect(episodes):
            weights = runner.put_object(policy.state_dict())
            results = runner.get([service(weights) for _ in range(episodes)])
            return sum(len(episode["rewards"]) for episode in results)

        yield collect


def collection(example, **_):
    with started(example) as collect:
        rate(lambda: collect(100))  # The example's default.


own_loop = collection


def first_episode(example):
    with started(example) as collect:
        collect(1)
        return time.time() - psutil.Process().create_time()


if __name__ == "__main__":
    serve(globals())
