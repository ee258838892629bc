"""The Ray actor that hosts one executor. It travels by value, to nodes that have only Ray."""

import functools
import importlib
import os
import socket
import sys
import tempfile
from typing import Any

import ray


@functools.cache
def actor_class() -> Any:
    # Ray pickles a local class by value. It may refer to nothing of ours until `board` has run.
    class FlameExecutor:
        async def locate(self) -> str:
            address = os.environ["FLAME_NODE_ADDRESS"] = ray.util.get_node_ip_address()
            return f"{socket.gethostname()} ({address})"

        async def board(self, bundle: dict[str, Any]) -> None:
            """Imports enough from the archive to unpack it, and then the rest from the files."""

            def load(path: str) -> Any:
                for name in [name for name in sys.modules if name.startswith("flame_runner")]:
                    del sys.modules[name]
                sys.path.insert(0, path)
                try:
                    return importlib.import_module("flame_runner.node")
                finally:
                    sys.path.remove(path)

            with tempfile.NamedTemporaryFile(suffix=".zip") as archive:
                archive.write(bundle["own_code"])
                archive.flush()
                folder, lock = load(archive.name).unpack(bundle)
            self.node = load(str(folder / "flame")).Node(bundle, folder, lock)

        async def ask(self, method: str, *arguments: Any) -> Any:
            return await getattr(self.node, method)(*arguments)

        async def send(self, turn: int, pieces: list[Any]) -> None:
            """A piece that is a Ray object is fetched once for the whole node."""
            data = [await piece if isinstance(piece, ray.ObjectRef) else piece for piece in pieces]
            await self.node.send(turn, data)

    # The dispatcher does all retrying, since only it knows what a call may repeat.
    options: Any = {"max_restarts": 0, "max_task_retries": 0, "enable_task_events": False}
    return ray.remote(**options)(FlameExecutor)
