"""A policy as plain data, and back."""

import dataclasses
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, cast

from flame_rl.connectors import Pipelines, RescaleActions, text
from flame_rl.connectors.pipelines import KINDS, Choice, customize
from flame_rl.errors import InputError
from flame_rl.naming import imports
from flame_rl.policy.distributions import FOR_INIT, with_prefix
from flame_rl.policy.policy import Policy
from flame_rl.policy.spec import NetworkBuilder, NetworkSpec, PolicySpec
from flame_rl.spaces import Array, Space, space_from_data, space_to_data
from flame_rl.storage import checkpoints, tensors
from flame_rl.storage.files import output_file
from flame_sdk.internal import suggest


class Spaces(NamedTuple):
    """The spaces that a stored policy was trained on."""

    observation_space: Space
    action_space: Space


def load_policy(
    path: str | os.PathLike[str],
    checkpoint: int | str | None = None,
    *,
    name: str | None = None,
    network: NetworkBuilder | None = None,
    connectors: Choice = None,
    allow_imports: bool = False,
) -> Policy:
    """Loads a run's policy, or a policy file. It starts no executor and unpickles nothing.

    Args:
        checkpoint: "best", or the iteration of a kept checkpoint. The default is the latest policy.
        name: Which policy, of a run with many agents. The default is the first trained one.
        network: As in training, if the policy has a network of your own.
        connectors: As in training, if the policy has a connector of your own.
        allow_imports: Find those two by the import paths in the file, which runs their modules.
    """
    file = checkpoints.choose(path, checkpoint)
    content = read(file)
    if name is not None:
        if name not in (named := content.get("policies", {})):
            hint = suggest(str(name), named) if named else "It has only one, so leave name out."
            raise InputError(f"{file} has no policy {name!r}. {hint}")
        content = named[name]
    spec = rebuild(content["blueprint"], file, network, connectors, allow_imports)
    return Policy(spec, content["weights"])


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Writes a policy file, which `load_policy`, `init=`, `teacher=` and the command read.

    Args:
        policy: From `from_sb3`, `Run.policy` or `load_policy`.
        path: The .safetensors file to write.
    """
    if not isinstance(policy, Policy):
        raise InputError(
            f"save_policy takes a Policy, not {policy!r:.60}. Give it run.policy, or what "
            "flame_rl.from_sb3 returns."
        )
    content = {"blueprint": describe(policy._spec), "weights": policy._weights}
    with output_file(Path(path), ".safetensors") as draft:
        tensors.write(draft, content | {"env_params": {}, "env_calls": []})


def rebuild(
    data: dict[str, Any],
    file: Path,
    network: NetworkBuilder | None = None,
    connectors: Choice = None,
    allow_imports: bool = False,
) -> PolicySpec:
    """The inverse of `describe`."""

    def allow(keyword: str, path: str) -> None:
        remedy = f"Pass {keyword}= as it was in training"
        imports.check_stored(path, f"The policy in {file}", allow_imports, remedy)

    def build(texts: dict[str, list[str]]) -> Pipelines:
        for line in filter(_is_own, _lines(texts, *KINDS)):
            allow("connectors", line)
        chains: Any = {name: [text.from_text(line) for line in texts[name]] for name in KINDS}
        return Pipelines(**chains)

    defaults = build(data["defaults"])
    if connectors is None:
        pipelines = build(data["connectors"] | {"learner": []})  # Acting needs none of those.
    else:
        pipelines = customize(defaults, connectors)
        check_connectors(data, pipelines, file)
    stored = data["network"]
    if stored["kind"] == "own" and network is None:
        allow("network", stored["builder"])
        network = imports.find(stored["builder"])
    elif stored["kind"] != "own" and network is not None:
        raise InputError(f"The policy in {file} has a built-in network. Leave network= out.")
    built = NetworkSpec(**stored | {"builder": network})
    images, info_keys = data["images"], data["info_keys"]
    spec = PolicySpec(*spaces_of(data), defaults, pipelines, images, info_keys, built)
    spec.keeps_normalizers = data["keeps_normalizers"]
    spec.is_converted = data.get("is_converted", False)
    return spec


def action_ranges(data: dict[str, Any]) -> Array | None:
    """As `PolicySpec.action_ranges`, for a described policy."""
    for line in filter(_is_rescaler, data["connectors"]["policy_to_env"]):
        rescaler = cast(RescaleActions, text.from_text(line))
        return rescaler._ranges(spaces_of(data).action_space)
    return None


def _is_rescaler(connector: str) -> bool:
    return connector.startswith("RescaleActions(")


def spaces_of(data: dict[str, Any]) -> Spaces:
    return Spaces(*(space_from_data(data[name]) for name in Spaces._fields))


def needs_code(data: dict[str, Any]) -> bool:
    """Whether a described policy acts through a network or a connector of a user's."""
    lines = _lines(data["connectors"], "env_to_policy", "policy_to_env")
    return data["network"]["kind"] == "own" or any(map(_is_own, lines))


def _is_own(connector: str) -> bool:
    return text.needs_import(connector) or not imports.is_importable(connector)


def read(file: Path) -> dict[str, Any]:
    try:
        content = tensors.read(file)
    except tensors.DamagedError:
        if not _is_sb3_model(file):
            raise
        raise InputError(
            f"{file} is a Stable-Baselines3 model, which only that library can load. Convert it "
            "with policy = flame_rl.from_sb3(PPO.load(path, env)), or the like, and keep that with "
            'flame_rl.save_policy(policy, "policy.safetensors").'
        ) from None
    if "blueprint" not in content:
        raise InputError(f"{file} holds no policy. Name a run folder or its {checkpoints.POLICY}.")
    return content


def _is_sb3_model(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return "_stable_baselines3_version" in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False


def read_start(source: Path) -> dict[str, Any]:
    """What `init=` starts from: a run's last checkpoint, which has its critics, or a policy."""
    file = checkpoints.choose(source, None)
    content = checkpoints.latest(source) or read(file)
    if kept := with_prefix(content.get("weights", {}), FOR_INIT):
        attributes: dict[str, Any] = {}
        content["learner"] = {"attributes": attributes, "gamma": float(kept.pop("gamma"))}
        for key, values in kept.items():  # As a checkpoint holds an algorithm's modules.
            name, _, part = key.partition(".")
            attributes.setdefault(name, {})[part] = "torch.Tensor", values
    return content


def describe(spec: PolicySpec) -> dict[str, Any]:
    network = {f.name: getattr(spec.network, f.name) for f in dataclasses.fields(NetworkSpec)}
    builder = spec.network.builder
    return {
        "observation_space": space_to_data(spec.observation_space),
        "action_space": space_to_data(spec.action_space),
        "defaults": _texts(spec.defaults),
        "connectors": _texts(spec.pipelines),
        "network": network | {"builder": builder and imports.path_of(builder)},
        "info_keys": spec.info_keys,
        "images": spec.images,
        "keeps_normalizers": spec.keeps_normalizers,
        "is_converted": spec.is_converted,
    }


def check_connectors(data: dict[str, Any], pipelines: Pipelines, source: Path) -> None:
    """Refuses connectors that would not act as those of a described policy did.

    The range of its actions is not compared.
    """
    stored, given = (
        [
            "RescaleActions()" if _is_rescaler(line) else line
            for line in _lines(texts, "env_to_policy", "policy_to_env")
        ]
        for texts in (data["connectors"], _texts(pipelines))
    )
    if len(stored) != len(given) or not all(map(text.same, stored, given)):
        normalizes = {any("NormalizeObservations" in x for x in each) for each in (stored, given)}
        names = "normalize_observations and connectors=" if len(normalizes) == 2 else "connectors="
        remedy = f"Pass {names} as in its training"
        if data.get("is_converted"):
            remedy = f"Leave out {names}, or list its own first"
        raise InputError(
            f"The policy in {source} has the connectors {', '.join(stored)}, but these would be "
            f"{', '.join(given)}. {remedy}."
        )


def _texts(pipelines: Pipelines) -> dict[str, list[str]]:
    return {name: [text.to_text(c) for c in getattr(pipelines, name)] for name in KINDS}


def _lines(texts: dict[str, list[str]], *names: str) -> list[str]:
    return [line for name in names for line in texts[name]]
