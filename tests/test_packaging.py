"""What an installed copy offers."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from flame_runner.provision.job import EXTRAS, Job
from flame_runner.provision.project import Project
from flame_runner.provision.references import name_of

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def test_a_requirement_on_an_extra_brings_that_extras_packages():
    for extra, lines in PROJECT["optional-dependencies"].items():
        declared = set(map(name_of, lines)) - {"flamepy", "ray", "torch"}
        assert set(map(name_of, EXTRAS.get(extra, ()))) == declared
    job = Job.of(Project(None, None), ["flame-rl[plot, onnx]>=0.1"], False)
    assert job.requirements.lines == ["matplotlib", "onnx", "onnxscript"]


def test_the_shell_completes_verbs():
    asking = {"_FLAME_COMPLETE": "complete_bash", "COMP_WORDS": "flame e", "COMP_CWORD": "1"}
    output = subprocess.check_output([sys.executable, "-m", "flame_rl"], env=os.environ | asking)
    assert output.split() == [b"eval", b"export"]
