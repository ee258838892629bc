"""Reads a TOML file of settings, such as a run's own `config.toml`."""

import re
import tomllib
from pathlib import Path
from typing import Any

from flame_rl import algorithms
from flame_rl.errors import InputError
from flame_rl.storage import migrations
from flame_rl.storage.tensors import check_format
from flame_rl.training import borrowed_names
from flame_rl.training.adaptation import displaced_by
from flame_rl.training.config import CODE, DATA, FLAGS_ONLY, is_unrecorded
from flame_rl.training.parsing import by_name, overridden, spellings, without_aliases

_BARE_COUNT = re.compile(r"(?m)^([ \t]*[\w-]+[ \t]*=[ \t]*)(\d[\d_.]*[kKmMbB])(?=[ \t]*(?:#|$))")
"""As in steps = 1M, which TOML would need in quotes."""
_NONE_IS_OFF = "|".join(borrowed_names.NONE_IS_OFF)
_BARE_NONE = re.compile(rf"(?m)^([ \t]*(?:{_NONE_IS_OFF})[ \t]*=[ \t]*)([Nn]one|null)\b")
"""As in target_kl = None. TOML has no such value."""


def merge_with_file(given: dict[str, Any], path: Path) -> dict[str, Any]:
    """Keywords for `train`: the file's, at its top or under [settings], and over them `given`."""
    table = _read(path)
    check_format(path, format := table.pop("format", migrations.FORMAT))
    table = {key: value for key, value in table.items() if key not in ("versions", "contents")}
    if not isinstance(nested := table.pop("settings", {}), dict):
        raise InputError(f"In {path}, settings must be a table, headed [settings].")
    stored = by_name([*table.items(), *nested.items()])
    theirs = ours = algorithms.name_of(given["algorithm"])
    if "algorithm" in stored:
        theirs = algorithms.name_of(migrations.upgrade_algorithm(str(stored["algorithm"])))
    if theirs != ours:
        raise InputError(f"{path} is for {theirs}, not {ours}. Name that one, or edit the file.")
    kind = algorithms.find_algorithm(ours).Settings
    migrations.upgrade_settings(
        stored, ours, str(stored.get("env")), format, stored.get("eval_env")
    )
    replaced = borrowed_names.implied_by(spellings(kind, given).values())
    replaced |= displaced_by(without_aliases(kind, given).keys(), kind, stored)
    if without_aliases(kind, given).keys() & {"steps", "iterations"}:
        replaced |= {"steps", "iterations", spellings(kind, stored).get("steps", "steps")}
    stored = {key: value for key, value in stored.items() if key not in replaced}
    for key, value in stored.items():
        if key in FLAGS_ONLY:
            remedy = "Leave it out"
            if key not in ("quiet", "runner"):
                remedy += f", and give flame train --{key}"
            raise InputError(f"In {path}, {key} is not a setting. {remedy}.")
        if key not in given and is_unrecorded(value):
            raise InputError(f"{path} has {key} = {value}, which {_how_to_give(key)}")
    return overridden(kind, stored, given)


def _how_to_give(key: str) -> str:
    """The rest of the message about a value that a run could only describe."""
    if key in (*CODE, "wrappers", "mapping"):
        return (
            "cannot be imported. Move that code into a module, and give it as "
            f"--set {key}=module:name."
        )
    if key in (*DATA, "teacher"):
        return f"was not stored. Save it, and give it as --set {key}=PATH."
    return "was not stored. Write plain values in its place, or pass it to flame_rl.train."


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        for bare in (_BARE_COUNT, _BARE_NONE):
            text = bare.sub(r'\1"\2"', text)
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} nests its values too deeply. Flatten them.") from None
    except tomllib.TOMLDecodeError as error:
        keys = re.findall(r"(?m)^\s*([\w-]+)\s*=", text) if "overwrite" in str(error) else []
        for key in (key for key in keys if keys.count(key) > 1):
            raise InputError(f"In {path}, {key} is given twice. Give it once.") from None
        raise InputError(
            f'{path} is not valid TOML: {error}. Write lines such as lr = 3e-4 or steps = "1M", '
            "each key once."
        ) from None
