"""Exports a policy to ONNX."""

import os
from pathlib import Path

from flame_rl.errors import InputError
from flame_rl.naming.imports import require_extra
from flame_rl.policy.policy import Policy


def to_onnx(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Writes a policy as an ONNX graph, from raw observations to its deterministic action.

    Args:
        policy: From `load_policy`, `Run.policy` or `from_sb3`.
        path: The .onnx file to write.
    """
    if not isinstance(policy, Policy):
        raise InputError(
            f"to_onnx takes a Policy, not {policy!r:.60}. Give it run.policy, or what "
            "flame_rl.load_policy returns."
        )
    require_extra("onnx", "Exporting", "onnx", "onnxscript")
    from flame_rl.export import graph

    graph.export(policy, Path(path))
