"""Nested plain data as one safetensors file: arrays as tensors, and the rest as JSON."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from flame_rl.errors import InputError
from flame_rl.spaces import Array
from flame_rl.storage.files import write_atomically
from flame_rl.storage.migrations import FORMAT, upgrade_content


class DamagedError(InputError):
    """A stored file cannot be read as what it should be."""

    def __init__(self, path: Path, problem: object) -> None:
        super().__init__(f"{path} is damaged, or was not written by flame ({problem}).")


def write(path: Path, content: dict[str, Any], summary: Any = None) -> None:
    """`content` holds dicts, lists, tuples, arrays and JSON values. `summary` is quick to read."""
    tensors: dict[str, Array] = {}
    skeleton = json.dumps(_pack(content, "", tensors))
    header = {
        "format": FORMAT,
        "summary": summary,
        "checksum": _checksum(skeleton, tensors),
        "content": skeleton,
    }
    write_atomically(path, *_chunks(tensors, {"flame": json.dumps(header)}))


def read(path: Path) -> dict[str, Any]:
    header, tensors = _open(path, with_tensors=True)
    if header.get("checksum") != _checksum(str(header.get("content")), tensors):
        raise DamagedError(path, "its checksum is wrong")
    content: dict[str, Any] = _unpack(json.loads(header["content"]), tensors)
    upgrade_content(content, header["format"])
    return content


def read_summary(path: Path) -> Any:
    return _open(path, with_tensors=False)[0].get("summary")


def check_format(path: Path, found: Any) -> None:
    if not isinstance(found, int):
        raise DamagedError(path, "it has no format version")
    if found > FORMAT:
        raise InputError(
            f"{path} has format {found}, and this flame-rl reads up to {FORMAT}. Upgrade flame-rl."
        )


def _open(path: Path, with_tensors: bool) -> tuple[dict[str, Any], dict[str, Array]]:
    import safetensors  # Learners on executors import this module, and read no files.

    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get("flame", "{}"))
            names = file.keys() if with_tensors else []
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise DamagedError(path, error) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    check_format(path, header.get("format") if isinstance(header, dict) else None)
    return header, tensors


def _chunks(tensors: dict[str, Array], metadata: dict[str, str]) -> list[bytes | memoryview]:
    """A safetensors file, from views. The library would copy a whole replay buffer twice."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # For alignment.
    index: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array, start = tensors[name], end
        end += array.nbytes
        if array.dtype.kind not in "biufc" or array.itemsize > 8:
            raise InputError(f"{name} is {array.dtype}, which cannot be stored. Use plain numbers.")
        kind = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        index[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(tensors[n].reshape(-1).data for n in names)]


def _checksum(skeleton: str, tensors: dict[str, Array]) -> int:
    checksum = zlib.crc32(skeleton.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(
            f"{name}{tensors[name].dtype}{tensors[name].shape}".encode(), checksum
        )
        checksum = zlib.crc32(tensors[name].reshape(-1).data, checksum)
    return checksum


def _pack(value: Any, name: str, tensors: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        name = name.lstrip(".")
        while name in tensors or name == "__metadata__":
            name += "_"
        tensors[name] = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, dict):
        pairs = [
            (_pack(k, name, tensors), _pack(v, f"{name}.{k}", tensors)) for k, v in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_pack(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value


def _unpack(packed: Any, tensors: dict[str, Array]) -> Any:
    match packed:
        case {"array": name}:
            return tensors[name]
        case {"scalar": name}:
            return tensors[name][()]
        case {"dict": pairs}:
            return {_unpack(key, tensors): _unpack(value, tensors) for key, value in pairs}
        case {"tuple": items}:
            return tuple(_unpack(items, tensors))
        case list():
            return [_unpack(item, tensors) for item in packed]
    return packed
