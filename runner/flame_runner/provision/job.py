"""What a back end must put in place before an executor can start."""

import functools
import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flame_runner.provision.cache import cache_folder
from flame_runner.provision.project import Project
from flame_runner.provision.references import name_of
from flame_runner.provision.requirements import Requirements, gather
from flame_runner.provision.snapshot import Snapshot, take_snapshot

# This project's code travels with the job, so a requirement on it means only what that code needs.
EXECUTOR_NEEDS = ("cloudpickle", "numpy")
COLLECTOR_NEEDS = ("greenlet", "gymnasium", "threadpoolctl")
RUNNER_NEEDS = (*EXECUTOR_NEEDS, "pathspec", "uv")
TRAINER_NEEDS = (
    *COLLECTOR_NEEDS,
    "array-api-compat",
    "filelock",
    "rich",
    "safetensors",
    "scipy",
    "setuptools",
    "tomli-w",
    "torch",
    "typer",
)
EXTRAS = {
    "atari": ("ale-py", "gymnasium>=1.1"),
    "brax": ("brax", "mujoco<4", "mujoco-mjx<4"),
    "minari": ("minari[hdf5]", "pillow"),
    "mlflow": ("mlflow",),
    "multiagent": ("mpe2", "pettingzoo", "pygame-ce"),
    "onnx": ("onnx", "onnxscript"),
    "plot": ("matplotlib",),
    "search": ("optuna",),
    "tensorboard": ("tensorboard",),
    "video": ("imageio[ffmpeg]", "pygame-ce"),
    "wandb": ("wandb",),
    "warp": ("mujoco-warp",),
}

_COPY = re.compile(r"""(?:(?<=["'(])/[^"'\n]*?|/[^\s"']*?)/work/[0-9a-f]{16}/code\b""")
"""The project's copy in the cache of any node."""
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .*$(?!\n    )', re.MULTILINE)


@dataclass
class Job:
    """The code and the requirements that a Runner gives its executors."""

    project: Project
    dependencies: Sequence[str]
    """Those given to the Runner."""
    requirements: Requirements
    """Those and the project's, less flame-rl."""
    uses_rl: bool
    isolated: bool
    """Whether to build an environment even if the driver's own would do."""

    @classmethod
    def of(cls, project: Project, dependencies: Sequence[str], isolated: bool) -> "Job":
        requirements = requirements_of(project, dependencies)
        uses_rl = "flame-rl" in map(name_of, requirements.references.lines)
        return cls(project, dependencies, requirements, uses_rl, isolated)

    @functools.cached_property
    def snapshot(self) -> Snapshot | None:
        return take_snapshot(self.project.root, cache_folder()) if self.project.root else None

    def explain(self, trace: str) -> str:
        """A remote traceback with the project's own paths, and a word on files left behind."""
        trace = _FRAME_WITHOUT_SOURCE.sub(_add_source, trace)
        if self.snapshot is None:
            return trace
        root = str(self.snapshot.root)
        trace = _COPY.sub(lambda _: root, trace)
        last = trace.rpartition("\n")[2]
        if re.search("No such file|not found|No module named|cannot open|does not exist", last):
            words = set(re.split(r"[^\w.-]+|(?<=\w)\.(?=\w+')", last) + re.split(r"[^\w.-]+", last))
            for name in self.snapshot.left_behind:
                if {Path(name).name, Path(name).name.partition(".")[0]} & words - {""}:
                    return (
                        f"{trace}\n\n{name} was not sent to executors, as it is ignored. To send "
                        f"it, add the line !{name} to .flameignore."
                    )
        return trace


def requirements_of(project: Project, dependencies: Sequence[str]) -> Requirements:
    """With the packages of the extras that are asked of flame-rl."""
    requirements = gather(project, dependencies)
    ours = [line for line in requirements.references.lines if name_of(line) == "flame-rl"]
    asked = re.findall(
        r"\w+", " ".join(re.findall(r"(?m)^\s*[\w.-]+\s*\[(.*?)\]", "\n".join(ours)))
    )
    needs = list(dict.fromkeys(need for extra in asked for need in EXTRAS.get(extra.lower(), ())))
    requirements.lines += needs
    requirements.about += needs
    return requirements


def _add_source(frame: re.Match[str]) -> str:
    """Only the driver has the text of a notebook's cell."""
    source = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}\n    {source}" if source else frame[0]
