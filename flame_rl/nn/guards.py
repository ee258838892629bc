"""The Python values that a traced step has read, and the check that they still hold.

A graph has those values built in. While a step is traced, a `Watcher` follows it from its function:

- An object's attributes are noted as they are read, by hooks that its class has for that time. So a
  counter that the step never reads is not among them.
- A function's closure and defaults are noted, and the globals that its code names. So are the
  attributes of a class or a Python module that such code names.
- A list, a dict, a set or an array is noted whole.

The `Guard` that results is asked before each call.
"""

import contextlib
import copy
import dis
import enum
import functools
import itertools
import logging
import operator
import random
import re
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flame_rl.policy.own_network import OwnNetwork

_MISSING = object()
_PLAIN = (int, float, complex, str, bytes, range, np.generic, enum.Enum, types.NoneType)
_PLAIN_IN_TORCH = (torch.dtype, torch.device)
_MUTABLE = (list, dict, set, deque, bytearray)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = re.compile(r"\._(for|back)ward_(pre_)?hooks")
"""A module keeps these under numbers that depend on what else the process has built."""
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_DRAWS = "it draws Python's or NumPy's random numbers, where torch's could be traced"
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_requires_grad = operator.attrgetter("requires_grad")


class NotStatic(Exception):
    """The step does something that one graph cannot repeat. The message says what."""


class Read(NamedTuple):
    """A place that a step has read: an attribute, a global or a variable of a closure."""

    name: str
    get: Callable[[], Any]


class Write(NamedTuple):
    """An attribute that a step assigns to, and has not read before."""

    owner: Any
    name: str
    value: Any


class _Identity:
    """Stands for an object in a snapshot. Its text is the same in every process."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __repr__(self) -> str:
        return type(self.value).__name__


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN + _PLAIN_IN_TORCH)


def _parts(value: Any) -> list[Any]:
    """What a container holds, and nothing for any other value."""
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, types.SimpleNamespace):
        return [vars(value)]
    return list(value) if isinstance(value, (tuple, *_MUTABLE)) else []


def _snapshot(value: Any, found: dict[int, Any]) -> Any:
    """All of a value that a graph may depend on. Adds its tensors and containers to `found`."""
    if isinstance(value, _PLAIN + _PLAIN_IN_TORCH):
        return type(value), value.tobytes() if isinstance(value, np.generic) else repr(value)
    if isinstance(value, Tensor) and value.layout == torch.strided and value.grad_fn is None:
        found.setdefault(id(value), value)
        return Tensor, value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if isinstance(value, np.ndarray):
        found[id(value)] = value
        return value.shape, value.dtype, repr(value) if value.dtype == object else value.tobytes()
    if isinstance(value, _MUTABLE):
        if id(value) in found:  # It may hold itself.
            return type(value)
        found[id(value)] = value
    elif not isinstance(value, tuple | frozenset | types.SimpleNamespace):
        return _Identity(value)
    return type(value), *[_snapshot(part, found) for part in _parts(value)]


def _tensor_ids(found: dict[int, Any]) -> list[int]:
    return [key for key, value in found.items() if isinstance(value, Tensor)]


def aliasing(tensors: Sequence[Tensor]) -> tuple[tuple[int, int, int], ...]:
    """For each tensor: the first that is the same, the first in its storage, and its offset."""
    same, storages, pattern = dict[int, int](), dict[int, int](), []
    for index, tensor in enumerate(tensors):
        address = tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
        first = storages.setdefault(address, index) if address else index
        offset = tensor.data_ptr() - tensors[first].data_ptr() if first != index else 0
        pattern.append((same.setdefault(id(tensor), index), first, offset))
    return tuple(pattern)


class Guard:
    """Tells whether what a step read in a trace is still so.

    Attributes:
        state: The graph's tensors. Where code has put another tensor of the same shape and type
            in the place of one, this has the new one.
    """

    def __init__(self, reads: Sequence[Read], state: Sequence[Tensor]) -> None:
        self._reads, self.state = reads, list(state)
        self._getters = [read.get for read in reads]
        found: list[Any] = []
        self._snapshots = list(self._take(found))
        self._tensors = [x for x in found if isinstance(x, Tensor)]
        self._aliasing = aliasing(self._tensors)
        self._remember(found)

    def holds(self) -> bool:
        if self._is_untouched():
            return True
        found: list[Any] = []
        if not all(map(operator.eq, self._take(found), self._snapshots)):
            return False
        tensors = [x for x in found if isinstance(x, Tensor)]
        if aliasing(tensors) != self._aliasing:
            return False
        successors = dict(zip(map(id, self._tensors), tensors, strict=True))
        self.state = [successors.get(id(tensor), tensor) for tensor in self.state]
        self._tensors = tensors
        self._remember(found)
        return True

    def fingerprints(self) -> dict[str, int]:
        """Of the values under each name. They are the same in every process."""
        found: dict[str, int] = {}
        for read, snapshot in zip(self._reads, self._snapshots, strict=True):
            if not _HOOKS.search(read.name):
                found[read.name] = zlib.crc32(repr(snapshot).encode(), found.get(read.name, 0))
        return found

    def _take(self, found: list[Any]) -> Iterator[Any]:
        for get in self._getters:
            within: dict[int, Any] = {}
            snapshot = _snapshot(get(), within)
            found += within.values()
            yield snapshot

    def _remember(self, found: list[Any]) -> None:
        """Lays the present objects out in flat lists, which are compared without a Python loop."""
        distinct = {id(x): x for x in found}.values()
        self._containers = [x for x in distinct if isinstance(x, _MUTABLE)]
        self._lengths = list(map(len, self._containers))
        self._views: list[Iterable[Any]] = []
        for container in filter(len, self._containers):
            self._views.append(container)
            if isinstance(container, dict):
                self._views.append(container.values())
        self._objects = list(self._present_objects())
        self._arrays = [(x, x.shape, x.tobytes()) for x in distinct if isinstance(x, np.ndarray)]
        self._distinct_tensors = [x for x in distinct if isinstance(x, Tensor)]
        self._marks = self._present_marks()

    def _present_objects(self) -> Iterator[Any]:
        return itertools.chain(map(operator.call, self._getters), *self._views)

    def _present_marks(self) -> list[Any]:
        """These change with `.data = ...` and `requires_grad_`, which leave a tensor in place."""
        tensors = self._distinct_tensors
        return [*map(Tensor.data_ptr, tensors), *map(_requires_grad, tensors)]

    def _is_untouched(self) -> bool:
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, self._present_objects(), self._objects))
            and self._present_marks() == self._marks
            and all(x.shape == shape and x.tobytes() == old for x, shape, old in self._arrays)
        )


class Watcher:
    """Notes what one call of a step reads and writes, and then puts the Python values back.

    Args:
        owners: Further objects whose attributes the function may reach.

    Attributes:
        reads: The places whose values the step has taken from before the call.
    """

    def __init__(self, function: Callable[..., Any], owners: Sequence[Any]) -> None:
        self.reads: list[Read] = []
        self._roots = function, *owners
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._seen: dict[int, Any] = {}
        self._places: set[tuple[int, str]] = set()
        self._snapshots: list[Any] = []
        self._assigned: dict[tuple[int, str], Any] = {}
        self._hooked: set[type] = set()
        self._names: dict[str, None] = {"forward": None}
        self._namespaces: list[tuple[Any, bool]] = []
        self._hooks, self._undo = contextlib.ExitStack(), contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Raises NotStatic if the block changes a value that it has read, or draws in Python."""
        generators = _global_generators()
        with self._undo:
            with self._hooks:
                register = nn.modules.module.register_module_forward_pre_hook
                self._hooks.enter_context(register(lambda module, _: self._watch(module)))
                for root in self._roots:
                    self._watch(root)
                yield
            if _global_generators() != generators:
                raise NotStatic(_DRAWS)
            self._check_unchanged()

    def writes(self) -> list[Write]:
        """What the step has assigned so far, which must be assigned again after each call."""
        found = []
        for (_, name), owner in self._assigned.items():
            value = _own_attribute(owner, name)
            if _is_plain(value) or (isinstance(value, Tensor) and id(value) not in self._seen):
                found.append(Write(owner, name, value))
            elif value is not _MISSING:
                raise NotStatic(f"it assigns a {type(value).__name__} to {name}")
        return found

    def _check_unchanged(self) -> None:
        for read, (old, snapshot, within) in zip(self.reads, self._snapshots, strict=True):
            found: dict[int, Any] = {}
            if _snapshot(read.get(), found) != snapshot:
                kind = "number" if isinstance(old, int | float) else "value"
                raise NotStatic(f"it changes the Python {kind} {read.name}")
            if _tensor_ids(found) != _tensor_ids(within):
                raise NotStatic(f"it assigns to {read.name}, where it could change that in place")

    def _note(self, holder: Any, key: str, name: str, get: Callable[[], Any]) -> bool:
        """Notes a read, and says whether it is the first use of that place."""
        if (id(holder), key) in self._places:
            return False
        self._places.add((id(holder), key))
        within: dict[int, Any] = {}
        value = get()
        self.reads.append(Read(name, get))
        self._snapshots.append((value, _snapshot(value, within), within))
        self._watch(value)
        return True

    def _watch(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, _PLAIN + _PLAIN_IN_TORCH):
            return
        self._seen[id(value)] = value
        if isinstance(value, _GENERATORS):
            raise NotStatic(_DRAWS)
        if isinstance(value, torch.Generator):
            raise NotStatic("it uses a Generator of its own")
        if isinstance(value, Iterator) and not hasattr(value, "fileno"):
            raise NotStatic(f"it takes values from a Python iterator ({type(value).__name__})")
        if isinstance(value, (np.ndarray, *_MUTABLE)):
            old = value.copy() if isinstance(value, np.ndarray) else copy.copy(value)
            self._undo.callback(_put_back, value, old)
        for part in (*_parts(value), *_wrapped(value)):
            self._watch(part)
        if isinstance(value, types.FunctionType):
            self._watch_function(value)
        elif isinstance(value, types.ModuleType):
            self._watch_namespace(value, with_functions=True)
        elif isinstance(value, type):
            self._watch_class(value, is_called=True)
        elif not isinstance(value, Tensor | np.ndarray | logging.Logger):
            self._hook(type(value))

    def _watch_function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            get = functools.partial(_cell_contents, cell)
            if name != "__class__" and self._note(cell, "", name, get) and get() is not _MISSING:
                self._undo.callback(setattr, cell, "cell_contents", get())
        if self._is_library(scope):
            return
        for key in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, key):
                name = f"{function.__name__}.{key}"
                self._note(function, key, name, functools.partial(getattr, function, key))
        for instruction in _instructions(code):
            name = instruction.argval
            if instruction.opname.endswith("_GLOBAL"):
                get = functools.partial(scope.get, name, _MISSING)
                if self._note(scope, name, name, get):
                    self._undo.callback(_put_back_entry, scope, name, get())
            elif instruction.opname == "IMPORT_NAME":
                self._watch(sys.modules.get(name))
            elif isinstance(name, str) and name not in self._names and _is_name(instruction):
                self._names[name] = None
                for namespace, with_functions in list(self._namespaces):
                    self._note_member(namespace, name, with_functions)

    def _watch_class(self, kind: type, is_called: bool) -> None:
        """Python calls special methods without reading them, so they count as read."""
        for base in kind.__mro__:
            self._watch_namespace(base, with_functions=is_called)
            for name, member in list(vars(base).items()) if self._is_users(base) else ():
                is_special = name.startswith("__") and isinstance(member, types.FunctionType)
                if is_special and (is_called or name not in _CONSTRUCTORS):
                    self._watch(member)

    def _watch_namespace(self, namespace: Any, with_functions: bool) -> None:
        if self._is_users(namespace) and (namespace, with_functions) not in self._namespaces:
            self._namespaces.append((namespace, with_functions))
            for name in list(self._names):
                self._note_member(namespace, name, with_functions)

    def _note_member(self, namespace: Any, name: str, with_functions: bool) -> None:
        members = vars(namespace)
        if name in members and (with_functions or not hasattr(members[name], "__get__")):
            get = functools.partial(members.get, name, _MISSING)
            if self._note(namespace, name, f"{namespace.__name__}.{name}", get):
                self._undo.callback(_put_back_member, namespace, name, members[name])

    def _hook(self, kind: type) -> None:
        """Has this class tell of each attribute that is read or assigned."""
        if kind in self._hooked or kind.__flags__ & _IMMUTABLE_TYPE:
            return
        self._hooked.add(kind)
        self._watch_class(kind, is_called=False)
        get: Any = kind.__getattribute__
        assign: Any = kind.__setattr__

        def get_attribute(owner: Any, name: str) -> Any:
            if id(owner) in self._seen and (id(owner), name) not in self._places:
                if name == "_mode" and issubclass(kind, OwnNetwork):
                    return None  # It only saves setting the modes again, so let them be set.
                self._before_read(owner, name, sys._getframe(1).f_globals)
            return get(owner, name)

        def set_attribute(owner: Any, name: str, value: Any) -> None:
            if id(owner) in self._seen:
                self._before_write(owner, name)
            assign(owner, name, value)

        for name, hook in (("__getattribute__", get_attribute), ("__setattr__", set_attribute)):
            self._hooks.callback(_put_back_member, kind, name, vars(kind).get(name, _MISSING))
            type.__setattr__(kind, name, hook)

    def _before_read(self, owner: Any, name: str, reader: dict[str, Any]) -> None:
        kind, attributes = type(owner), _attributes(owner)
        label = f"{kind.__name__}.{name}"
        if name == "__dict__" and issubclass(kind, nn.Module) and self._is_library(reader):
            for member in _MODULE_MEMBERS:  # That is how torch looks in these.
                self._before_read(owner, member, reader)
        elif name == "__dict__":
            self._note(owner, name, label, lambda: attributes)
        elif not name.startswith("__"):
            members = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
            is_code = any(hasattr(member, "__get__") for member in members[:1])
            if any(name in attributes.get(member, ()) for member in _MODULE_MEMBERS):
                return  # Torch goes on to look there.
            if name in attributes or not members or (is_code and not _is_slot(kind, name)):
                self._note(owner, name, label, functools.partial(attributes.get, name, _MISSING))
            else:
                self._note(owner, name, label, functools.partial(getattr, owner, name, _MISSING))
            for member in members if is_code else ():  # All of them, as super() may call any.
                self._watch(member)

    def _before_write(self, owner: Any, name: str) -> None:
        kind = type(owner)
        self._undo.callback(_put_back_attribute, owner, name, _own_attribute(owner, name))
        for base in kind.__mro__:
            if isinstance(member := vars(base).get(name), property):
                self._watch(member.fset)
        if (id(owner), name) not in self._places:
            self._places.add((id(owner), name))
            self._assigned[id(owner), name] = owner

    def _is_users(self, namespace: Any) -> bool:
        module = sys.modules.get(namespace.__module__) if isinstance(namespace, type) else namespace
        return module is None or not self._is_library(vars(module))

    def _is_library(self, scope: dict[str, Any]) -> bool:
        """Whether these are a library's globals, which are its constants and its caches."""
        package, path = str(scope.get("__name__")).partition(".")[0], scope.get("__file__") or ""
        if package in ("flame_rl", "torch", "numpy", *sys.builtin_module_names):
            return True
        is_installed = "site-packages" in path or "dist-packages" in path
        return package != self._package and (is_installed or path.startswith(_STANDARD_LIBRARY))


def _wrapped(value: Any) -> list[Any]:
    """What a method, a property or a partial function calls, and with what."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return []


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Also those of the lambdas, comprehensions and functions within it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_name(instruction: dis.Instruction) -> bool:
    """Whether its text may name an attribute, as a constant does in a call of getattr."""
    is_named = instruction.opcode in dis.hasname or instruction.opcode in dis.hasconst
    return is_named and not instruction.argval.startswith("__")


def _global_generators() -> Any:
    return random.getstate(), _snapshot(np.random.get_state(), {})


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _MISSING


def _attributes(owner: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _is_slot(kind: type, name: str) -> bool:
    return any(isinstance(vars(x).get(name), types.MemberDescriptorType) for x in kind.__mro__)


def _own_attribute(owner: Any, name: str) -> Any:
    """Without calling any code of the owner's."""
    if _is_slot(type(owner), name):
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(owner, name)
    return _attributes(owner).get(name, _MISSING)


def _put_back(value: Any, old: Any) -> None:
    if isinstance(value, np.ndarray):
        if value.tobytes() != old.tobytes():
            value[...] = old
    elif list(map(id, _parts(value))) != list(map(id, _parts(old))):
        value.clear()
        if isinstance(value, dict | set):
            value.update(old)
        else:
            value.extend(old)


def _put_back_entry(entries: dict[str, Any], name: str, old: Any) -> None:
    if old is _MISSING:
        entries.pop(name, None)
    else:
        entries[name] = old


def _put_back_attribute(owner: Any, name: str, old: Any) -> None:
    if not _is_slot(type(owner), name):
        _put_back_entry(_attributes(owner), name, old)
    elif old is not _MISSING:
        object.__setattr__(owner, name, old)


def _put_back_member(namespace: Any, name: str, old: Any) -> None:
    if not isinstance(namespace, type):
        _put_back_entry(vars(namespace), name, old)
    elif old is _MISSING:
        type.__delattr__(namespace, name)
    elif vars(namespace).get(name) is not old:
        type.__setattr__(namespace, name, old)
