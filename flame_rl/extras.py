"""Optional packages, and the command that installs each."""

import importlib.util

from flame_rl.errors import InputError


def require(extra: str, purpose: str, *modules: str) -> None:
    """Refuses quickly, without importing anything."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f'{purpose} needs {module}. Run: pip install "flame-rl[{extra}]"')
