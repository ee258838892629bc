"""Starts a program in an environment that meets its requirements."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from flame_runner.backends import CLIENTS
from flame_runner.errors import SetupError, suggest
from flame_runner.provision.job import RUNNER_NEEDS, TRAINER_NEEDS, Job
from flame_runner.provision.launch import Launch
from flame_runner.provision.project import is_too_broad, project_of


def become(path: Path, arguments: Sequence[str], isolated: bool) -> NoReturn:
    """Replaces this process with the program, whose signals and exit code are then its own."""
    script = _find_script(path)
    job = Job.of(project_of(script.resolve()), (), isolated)
    job.uses_rl = job.uses_rl or _mentions_rl(script)
    needs = [*RUNNER_NEEDS, *(TRAINER_NEEDS if job.uses_rl else ())]
    if client := CLIENTS.get(os.environ.get("FLAME_BACKEND", "")):
        needs.append(client)
    launch = Launch(job, copy_project=False, needs=needs)
    met = f"{launch.site.prefix}\n{job.requirements.digest}"
    variables = launch.site.variables | {"FLAME_REQUIREMENTS_MET": met}
    launch.hand_down()
    command = launch.site.command("-P", "-m", "flame_runner.program", str(script), *arguments)
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(command[0], command, variables)


def _find_script(path: Path) -> Path:
    script = path / "main.py" if path.is_dir() else path
    if script.is_file() and (script.suffix == ".py" or script.read_bytes()[:2] == b"#!"):
        return script
    if script.is_file():
        raise SetupError(f"{path} is not a Python file. Name one, or a folder with a main.py.")
    if path.is_dir():
        others = sorted(str(file) for file in path.glob("*.py"))
        hint = f"Name one of: {', '.join(others[:10])}." if others else "Name a Python file."
        raise SetupError(f"{path} has no main.py. {hint}")
    nearby = [str(p) for p in path.parent.glob("[!.]*") if p.is_dir() or p.suffix == ".py"]
    hint = suggest(str(path), nearby)
    remedy = hint if hint.startswith("Did") else "Name a Python file, or a folder with a main.py."
    raise SetupError(f"There is no program at {path}. {remedy}")


def _mentions_rl(script: Path) -> bool:
    """For a program that uses flame_rl without declaring it."""
    files = [script, *([] if is_too_broad(script.resolve().parent) else script.parent.glob("*.py"))]
    return any(file.is_file() and b"flame_rl" in file.read_bytes() for file in files)
