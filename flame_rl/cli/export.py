"""flame export"""

from pathlib import Path
from typing import Annotated

import typer

import flame_rl
from flame_rl.cli import options
from flame_rl.naming.imports import require_extra


def export(
    run: Annotated[Path, typer.Argument(help="A run folder, or a policy file.")],
    file: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    checkpoint: options.Checkpoint = None,
    policy: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which, of a run with many agents.")
    ] = None,
    allow_imports: options.AllowImports = False,
) -> None:
    """Write a policy as an ONNX graph, from raw observations to env actions."""
    require_extra("onnx", "Exporting", "onnx", "onnxscript")
    from flame_rl.export import graph

    loaded = flame_rl.load_policy(run, checkpoint, name=policy, allow_imports=allow_imports)
    ends = graph.export(loaded, file)
    print(f"The graph is in {file}")
    for side, tensors in zip(("input", "output"), ends, strict=True):
        for name, tensor in tensors.items():
            shape = ", ".join(["batch", *map(str, tensor.shape[1:])])
            print(f"  {side:<6} {name}: {str(tensor.dtype).removeprefix('torch.')} [{shape}]")
