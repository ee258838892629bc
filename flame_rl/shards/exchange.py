"""How the executors of a run's shards reach each other: shared memory, or `torch.distributed`."""

import contextlib
import datetime
import mmap
import os
import pickle
import select
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from flame_rl.nn.collectives import Contribution
from flame_sdk.internal import unnamed_file, usable_cores

_distributed: Any = torch.distributed
_SOCKET = "shards"
_ALIGNMENT = 64
_SPIN_SECONDS = 0.002
"""Where each executor has a core, it polls this long before it sleeps, since waking takes time."""


class PeerLost(Exception):
    """Another executor has died, or is late."""


class Exchange(Protocol):
    def all_gather(self, own: list[Contribution], seconds: float) -> list[Contribution]:
        """Those of all executors, in order. Their arrays last until the next call."""

    def close(self) -> None: ...


class Alone:
    """The exchange of a process that holds every shard."""

    def all_gather(self, own: list[Contribution], seconds: float) -> list[Contribution]:
        return own

    def close(self) -> None:
        pass


class Location(NamedTuple):
    """Where an executor is.

    Attributes:
        machine: The same for executors that can share memory.
        folder: That of its Unix socket.
        address: Its node's IP address, if the back end gives one.
    """

    machine: str
    folder: str
    address: str


def listen() -> tuple[socket.socket, Location]:
    """On a Unix socket in a folder that only this user can open, and that ends with the process."""
    folder = Path(os.environ["FLAME_SCRATCH"])
    folder.mkdir(0o700, exist_ok=True)
    (folder / _SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with contextlib.chdir(folder):  # A socket's path has room for only about 100 characters.
        listener.bind(_SOCKET)
    listener.listen()
    machine = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux's containers and namespaces may share a name.
        machine.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        machine.append(os.readlink("/proc/self/ns/mnt"))
    return listener, Location(" ".join(machine), str(folder), os.getenv("FLAME_NODE_ADDRESS", ""))


class SharedMemoryExchange:
    """Each executor writes to memory of its own, which has no name and which the others map.

    It then sends each of them a byte. That orders the write before their reads on any CPU, lets
    them sleep while they wait, and tells them at once of its death. It has two buffers, and uses
    them in turn, since a peer may still be reading the last.
    """

    def __init__(
        self, rank: int, listener: socket.socket, locations: Sequence[Location], seconds: float
    ) -> None:
        self._rank, self._turn = rank, 0
        self._spins = len(locations) <= usable_cores()
        self._peers: dict[int, socket.socket] = {}
        self._files = {rank: [unnamed_file(), unnamed_file()]}
        self._maps: dict[int, memoryview] = {}
        with _as_peer_lost():
            listener.settimeout(seconds)
            connections = [_connect(each.folder) for each in locations[:rank]]
            connections += [listener.accept()[0] for _ in locations[rank + 1 :]]
            for connection in connections:
                connection.settimeout(seconds)
                socket.send_fds(connection, [bytes([rank])], self._files[rank])
            for connection in connections:
                theirs, files, _, _ = socket.recv_fds(connection, 1, 2)
                if not theirs:
                    raise PeerLost("an executor died")
                self._peers[theirs[0]], self._files[theirs[0]] = connection, files
                connection.settimeout(None)

    def all_gather(self, own: list[Contribution], seconds: float) -> list[Contribution]:
        self._turn, offset = 1 - self._turn, 0
        for frame in _pack(own):
            while frame:
                written = os.pwrite(self._files[self._rank][self._turn], frame, offset)
                frame, offset = frame[written:], offset + written
        with _as_peer_lost():
            for peer in self._peers.values():
                peer.send(b".")
            for peer in self._peers.values():
                self._wait_for(peer, seconds)
        gathered = []
        for rank in range(len(self._files)):
            gathered += own if rank == self._rank else _unpack(self._read(rank))
        return gathered

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()
        for files in self._files.values():
            for file in files:
                os.close(file)
        self._peers, self._files, self._maps = {}, {}, {}

    def _wait_for(self, peer: socket.socket, seconds: float) -> None:
        poller = select.poll()
        poller.register(peer, select.POLLIN)
        stop_spinning = time.perf_counter() + _SPIN_SECONDS
        while self._spins and not poller.poll(0) and time.perf_counter() < stop_spinning:
            os.sched_yield()
        if not poller.poll(1000 * seconds):
            raise PeerLost(f"an executor was over {seconds:.0f} s late")
        if not peer.recv(1):
            raise PeerLost("an executor died")

    def _read(self, rank: int) -> memoryview:
        file = self._files[rank][self._turn]
        if file not in self._maps or _packed_size(self._maps[file]) > len(self._maps[file]):
            self._maps[file] = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_READ))
        return self._maps[file]


def _connect(folder: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.chdir(folder):
        connection.connect(_SOCKET)
    return connection


def open_store(address: str) -> Any:
    """The first executor's meeting point for a GlooExchange, on its node's address alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = socket.create_server((address, 0), family=family)
    port = server.getsockname()[1]
    return _distributed.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )


class GlooExchange:
    """For executors on several machines. It gathers, since an all-reduce sums in its own order."""

    def __init__(
        self, rank: int, store: Any, locations: Sequence[Location], port: int, seconds: float
    ) -> None:
        gloo = _distributed.ProcessGroupGloo
        options, timeout = gloo._Options(), datetime.timedelta(seconds=seconds)
        options._timeout, options._threads, self._size = timeout, 1, len(locations)
        with _as_peer_lost():
            options._devices = [gloo.create_device(hostname=locations[rank].address)]
            store = store or _distributed.TCPStore(locations[0].address, port, timeout=timeout)
            self._group = gloo(store, rank, self._size, options)

    def all_gather(self, own: list[Contribution], seconds: float) -> list[Contribution]:
        packed = np.frombuffer(b"".join(_pack(own)), np.uint8)
        sizes = self._all_gather(torch.tensor([len(packed)]), seconds)
        padded = np.pad(packed, (0, int(max(sizes)) - len(packed)))
        parts = self._all_gather(torch.from_numpy(padded), seconds)
        return [each for part in parts for each in _unpack(part.numpy().data)]

    def close(self) -> None:
        self._group = None

    def _all_gather(self, own: torch.Tensor, seconds: float) -> list[Any]:
        parts = [torch.empty_like(own) for _ in range(self._size)]
        options = _distributed.distributed_c10d.AllgatherOptions()
        options.timeout = datetime.timedelta(seconds=seconds)
        with _as_peer_lost():
            self._group.allgather([parts], [own], options).wait()
        return parts


@contextlib.contextmanager
def _as_peer_lost() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise PeerLost(f"an executor could not be reached ({error!s:.200})") from error


def _pack(contributions: list[Contribution]) -> list[memoryview]:
    """A table of where the frames lie, and then those: a pickle, and each of its arrays."""
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(contributions, 5, buffer_callback=arrays.append)
    frames = [memoryview(pickled), *(array.raw() for array in arrays)]
    end, bounds, padded = 16 * (len(frames) + 1), [], []
    for frame in frames:
        start = end + -end % _ALIGNMENT
        padded += [memoryview(bytes(start - end)), frame]
        end = start + len(frame)
        bounds += [start, end]
    return [np.array([end, len(frames), *bounds], np.int64).data.cast("B"), *padded]


def _packed_size(packed: memoryview) -> int:
    return packed[:8].cast("q")[0]


def _unpack(packed: memoryview) -> list[Contribution]:
    count = packed[8:16].cast("q")[0]
    bounds = packed[16 : 16 * (count + 1)].cast("q").tolist()
    pickled, *arrays = (packed[a:b] for a, b in zip(bounds[::2], bounds[1::2], strict=True))
    return pickle.loads(pickled, buffers=arrays)  # type: ignore[no-any-return]
