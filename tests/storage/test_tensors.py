import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from flame_rl.errors import InputError
from flame_rl.storage import tensors

DTYPES = st.sampled_from([np.bool_, np.uint8, np.int64, np.uint64, np.float32, np.float64])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
LEAVES = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    ARRAYS,
    ARRAYS.map(np.transpose),
    st.sampled_from([np.float32(0.5), np.float64(2), np.bool_(True)]),
)
KEYS = st.sampled_from(["a", "a.a", "", "0", 0, "array", "__metadata__", (1, "a")])
TREES = st.recursive(
    LEAVES,
    lambda parts: st.lists(parts) | st.lists(parts).map(tuple) | st.dictionaries(KEYS, parts),
    max_leaves=6,
)


def spelled_out(value):
    if isinstance(value, dict):
        return [(key, spelled_out(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(spelled_out, value))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return repr(value)


@settings(max_examples=40)
@given(st.dictionaries(KEYS, TREES, max_size=3))
def test_nested_data_comes_back_as_it_was(content):
    with tempfile.TemporaryDirectory() as folder:
        tensors.write(Path(folder, "file"), content)
        assert spelled_out(tensors.read(Path(folder, "file"))) == spelled_out(content)


def test_no_changed_or_missing_byte_goes_unnoticed():
    path, content = Path("file"), {"weights": np.arange(3.0), "steps": 12}
    tensors.write(path, content)
    data = path.read_bytes()
    for place in range(len(data)):
        path.write_bytes(data[:place])
        with pytest.raises(tensors.DamagedError):
            tensors.read(path)
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with contextlib.suppress(ValueError):  # Damaged, or of a newer format.
            assert spelled_out(tensors.read(path)) == spelled_out(content)


@pytest.mark.parametrize("metadata", [None, {"flame": "[]"}, {"flame": '{"format": 1}'}])
def test_another_programs_file_is_refused_by_name(metadata):
    safetensors.numpy.save_file({"weights": np.zeros(2)}, "theirs", metadata)
    with pytest.raises(InputError, match="theirs is damaged, or was not written by flame"):
        tensors.read(Path("theirs"))
