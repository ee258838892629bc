"""Chooses the files of a project that go to executors."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from flame_runner.errors import SetupError

MAX_BYTES = 100 * 1024 * 1024
MAX_FILES = 10_000

_LEFT_BEHIND = GitIgnoreSpec.from_lines(
    [
        *(".git", ".hg", ".svn", "__pycache__/", "node_modules/", ".*_cache/", ".hypothesis/"),
        *(".tox/", ".nox/", ".ipynb_checkpoints/", ".cache/"),
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
        *(".ssh/", ".aws/", ".gnupg/", ".kube/", "*.pem", "*.key", "*.p12", "*.pfx"),
        *("id_rsa*", "id_ecdsa*", "id_ed25519*", "credentials.json", "secrets.toml"),
    ]
)
# Ignore rules in rising precedence, each with what makes a path relative to its own folder.
_Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass
class Snapshot:
    """Paths relative to `root`."""

    root: Path
    files: dict[str, int] = field(default_factory=dict)
    """With their sizes."""
    folders: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)


def take_snapshot(root: Path, skip: Path | None = None) -> Snapshot:
    """Lists what .gitignore and .flameignore let through, less secrets, environments and runs."""
    snapshot = Snapshot(root)
    pending = [(root, _inherited_rules(root), _rules(root, ".flameignore"), {root.resolve()})]
    while pending and len(snapshot.files) + len(snapshot.folders) <= MAX_FILES:
        folder, git_rules, own_rules, above = pending.pop()
        git_rules = git_rules + _rules(folder, ".gitignore")
        rules = [*git_rules, (root, _LEFT_BEHIND), *own_rules]
        for path in _entries(folder):
            name, is_folder = str(path.relative_to(root)), path.is_dir()
            if _ignored(path, is_folder, rules) or path == skip:
                snapshot.left_behind.append(name)
            elif is_folder and not _is_generated(path) and path.resolve() not in above:
                snapshot.folders.append(name)
                inner = own_rules + _rules(path, ".flameignore")
                pending.append((path, git_rules, inner, above | {path.resolve()}))
            elif path.is_file():
                snapshot.files[name] = path.stat().st_size
            else:
                snapshot.left_behind.append(name)
    _check_size(snapshot)
    return snapshot


def _entries(folder: Path) -> list[Path]:
    try:
        return [path for path in sorted(folder.iterdir()) if os.access(path, os.R_OK)]
    except OSError:
        return []


def _rules(folder: Path, name: str) -> _Rules:
    try:
        lines = (folder / name).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    try:
        return [(folder, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise SetupError(f"Cannot read {folder / name}: {error}. Fix that line.") from None


def _inherited_rules(root: Path) -> _Rules:
    """The rules of the repository that the project lies in, unless they ignore all of it."""
    rules: _Rules = []
    for folder in () if (root / ".git").exists() else root.parents:
        rules = _rules(folder, ".gitignore") + rules
        if (folder / ".git").exists():
            return [] if _ignored(root, True, rules) else rules
    return []


def _ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        relative = str(path)[len(str(folder)) :].lstrip("/") + "/" * is_folder
        if (verdict := spec.check_file(relative).include) is not None:
            return verdict
    return False


def _is_generated(folder: Path) -> bool:
    """Whether this is a virtual environment, a conda one, or a folder that flame wrote."""
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta", ".flame"))


def _check_size(snapshot: Snapshot) -> None:
    total, count = sum(snapshot.files.values()), len(snapshot.files) + len(snapshot.folders)
    if total <= MAX_BYTES and count <= MAX_FILES:
        return
    largest = sorted(snapshot.files.items(), key=lambda item: -item[1])[:5]
    excess = f"{total / 2**20:,.0f} MB" if total > MAX_BYTES else f"over {MAX_FILES:,} files"
    raise SetupError(
        f"The project in {snapshot.root} holds {excess}, and at most {MAX_BYTES >> 20} MB in "
        f"{MAX_FILES:,} files can go to executors. The largest are:\n"
        + "".join(f"  {size / 2**20:8.1f} MB  {name}\n" for name, size in largest)
        + "List what executors do not need in .flameignore, and open large data by absolute path."
    )
