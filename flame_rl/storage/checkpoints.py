"""A run's `checkpoints` folder, and the choice of a stored policy."""

import itertools
import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.errors import InputError
from flame_rl.storage import tensors
from flame_rl.storage.files import CONFIG, write_atomically

POLICY = "policy.safetensors"
LEAGUE = "league.json"
FOLDER = "checkpoints"

log = logging.getLogger("flame")


def path_of(run: Path, name: int | str) -> Path:
    stem = f"{name:08d}" if isinstance(name, int) else name
    return run / FOLDER / f"{stem}.safetensors"


def iterations(run: Path) -> list[int]:
    """Of the run's checkpoints, oldest first."""
    paths = (run / FOLDER).glob("*.safetensors")
    return sorted(int(path.stem) for path in paths if re.fullmatch("[0-9]{8,}", path.stem))


def latest(run: Path, *, set_aside: bool = False) -> dict[str, Any] | None:
    """The last whole checkpoint, or None if there are none at all.

    With `set_aside`, damaged ones after it are renamed, to make way for those that follow it.
    """
    damaged: list[Path] = []
    for iteration in reversed(iterations(run)):
        try:
            if "standing" not in (content := tensors.read(path_of(run, iteration))):
                raise tensors.DamagedError(path_of(run, iteration), "it is no checkpoint")
        except tensors.DamagedError as error:
            log.warning("%s Trying the checkpoint before it.", error)
            damaged.append(path_of(run, iteration))
            continue
        for path in damaged if set_aside else ():
            path.replace(path.with_suffix(".damaged"))
        return content
    if damaged:
        raise InputError(f"Every checkpoint of {run} is damaged. Restore one from a backup.")
    return None


def misfit(run: Path, problem: object) -> InputError:
    return InputError(
        f"The checkpoint in {run} does not fit the settings in its {CONFIG}: {problem}. Undo the "
        "edits to that file, or start a new run from this one's policy with init= (--init)."
    )


def preserve_policies(run: Path, checkpoint: dict[str, Any]) -> None:
    """Copies aside the policies that resuming from an older checkpoint would overwrite."""
    best = checkpoint.get("standing", {}).get("best") or {}
    for path, resumed in ((run / POLICY, checkpoint), (path_of(run, "best"), best)):
        try:
            stored = tensors.read(path)
        except InputError:  # Missing or damaged, so there is nothing to lose.
            continue
        ours, theirs = stored.get("weights", {}), resumed.get("weights", {})
        if not all(np.array_equal(ours[key], theirs.get(key, ())) for key in ours):
            names = (run / f"{path.stem}-before-resume-{n}.safetensors" for n in itertools.count(1))
            kept = next(name for name in names if not name.exists())
            write_atomically(kept, path.read_bytes())
            log.warning("%s is not that of the last checkpoint, so it is kept as %s.", path, kept)


def save(run: Path, policy: dict[str, Any], learner: Any, state: dict[str, Any], keep: int) -> None:
    """Writes the policies, and last the checkpoint: once that is there, so is all that it implies.

    Then removes all but the last `keep` checkpoints, and what a killed writer left half written.
    """
    tensors.write(run / POLICY, policy)
    if best := state["best"]:
        summary = {key: best[key] for key in ("iteration", "score", "by", "task", "episodes")}
        best = best | {"env_calls": policy["env_calls"][: best["calls"]]}
        tensors.write(
            path_of(run, "best"), {k: best.get(k, part) for k, part in policy.items()}, summary
        )
    tensors.write(
        path_of(run, state["iteration"]), policy | {"learner": learner, "standing": state}
    )
    for iteration in iterations(run)[:-keep]:
        path_of(run, iteration).unlink(missing_ok=True)
    for partial in (run / FOLDER).glob(".*.partial"):
        partial.unlink()


def choose(location: str | os.PathLike[str], checkpoint: int | str | None) -> Path:
    """The file for a run folder and "latest", "best" or an iteration; or the file named."""
    path = Path(location).expanduser()
    if path.is_file() and checkpoint is None:
        return path
    if not (path / POLICY).exists() and not iterations(path):
        what = "is not a run folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {what}. Name a folder that holds {POLICY}.")
    if checkpoint in (None, "latest"):
        return path / POLICY
    name = int(str(checkpoint)) if re.fullmatch("[0-9]+", str(checkpoint)) else checkpoint
    kept = [*iterations(path), *(["best"] if path_of(path, "best").exists() else []), "latest"]
    if name is None or name not in kept:
        raise InputError(
            f"{path} has no checkpoint {checkpoint!r}. Choose from: {', '.join(map(str, kept))}."
        )
    return path_of(path, name)
