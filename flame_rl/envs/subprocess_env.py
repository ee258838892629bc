"""An env in a process of its own, so that it can be stopped when it hangs and built again."""

import contextlib
import copy
import functools
import logging
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from flame_rl.envs.indices import building, in_a_run
from flame_rl.envs.spec import EnvCall, EnvSpec, close_env
from flame_rl.envs.wrappers import call_method, layers_of
from flame_rl.errors import ContractError, EnvFailure, InputError
from flame_rl.seeding import SpaceSeeder, seed_globals
from flame_rl.spaces.checks import InvalidValue
from flame_sdk.internal import ForkGuard, SupervisedProcess, adopt_orphans, describe_exit, dumps

BUILD_SECONDS = 120.0
"""What building an env may take beyond `step_timeout`."""
_CLOSE_SECONDS = 2.0
_LONGEST_POLL = 2**31 / 1000

_reported: set[str] = set()
"""The envs whose first failure this process has shown."""

log = logging.getLogger("flame")


class SubprocessEnv:
    """A proxy for an env in a subprocess. Only `step` ever raises EnvFailure."""

    def __init__(self, spec: EnvSpec, seed: int, index: int) -> None:
        self._name, self._spec, self._seed, self._index = spec.name, spec, seed, index
        self._has_asked = False
        """Whether the env called `env_index`, once it has been built."""
        self._calls: list[EnvCall] = []
        self._failures = self._in_a_row = 0
        self._built = False
        self._process: SupervisedProcess | None = None
        self._start()  # A group's processes start side by side.

    def reset(self, **kwargs: Any) -> Any:
        return self._insist("reset", kwargs)

    def step(self, action: Any) -> Any:
        try:
            result = self._ask("step", action, self._spec.step_timeout)
        except EnvFailure as failure:
            self._give_up(failure)
            raise
        self._in_a_row = 0
        return result

    def call_method(self, *call: Any) -> Any:
        """Unlike a call through an attribute, this is made again when the env is rebuilt."""
        result = self._insist("call", call)
        self._calls.append(call)
        return result

    def take_failures(self) -> int:
        count, self._failures = self._failures, 0
        return count

    def close(self) -> None:
        self._discard()
        self._stop()

    @property
    def unwrapped(self) -> "SubprocessEnv":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        kind, value = self._insist("get", name)
        if kind == "missing":
            raise AttributeError(f"{self._name} has no attribute {name!r}")
        if kind == "method":
            return lambda *args, **kwargs: self._insist("call", (name, args, kwargs))
        if name.endswith("_space"):
            vars(self)[name] = value
        if isinstance(value, np.ndarray):  # A change to this copy would be lost.
            value.flags.writeable = False
        return _RemoteGenerator(self, name) if isinstance(value, np.random.Generator) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            vars(self).pop(name, None)
            self._insist("set", (name, value))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the proxy is a copy of the env, in this process."""
        return copy.copy, (self._insist("apply", copy.copy),)

    def _follow(self, spec: EnvSpec) -> None:
        """Takes the masks that another spec of the same env reads."""
        self._spec = spec
        self._insist("expose_masks", dumps(spec, spec.name))

    def _insist(self, request: str, argument: Any) -> Any:
        timeout = self._spec.step_timeout
        while True:
            try:
                if not self._built:
                    self._start()
                    longer = timeout and timeout + BUILD_SECONDS
                    recipe = dumps((self._spec, self._seed, self._index), self._name)
                    self._has_asked = self._ask("build", (recipe, self._calls), longer)
                    self._built = True
                return self._ask(request, argument, timeout)
            except EnvFailure as failure:
                self._give_up(failure)

    def _ask(self, request: str, argument: Any, timeout: float) -> Any:
        assert self._process
        message = pickle.dumps((request, argument))
        try:
            self._unanswered += 1  # First, since a signal often lands as the send returns.
            self._connection.send_bytes(message)
            while self._unanswered:  # More than one only if a wait was interrupted.
                if not self._connection.poll(timeout if 0 < timeout < _LONGEST_POLL else None):
                    self._stop()
                    raise EnvFailure(f"took more than {timeout:g} s to {request}.")
                self._unanswered -= 1
                kind, value = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self._stop()
            raise EnvFailure(f"{describe_exit(status)} during {request}.") from None
        if kind == "refused":
            raise value
        if kind == "raised":
            raise EnvFailure(f"raised during {request}:\n\n{value}")
        return value

    def _give_up(self, failure: EnvFailure) -> None:
        """Discards the env, and raises if it has now failed too often."""
        self._failures += 1
        self._in_a_row += 1
        self._discard()
        if self._in_a_row > self._spec.env_retries:
            raise ContractError(
                f"{self._name} {failure}\nThat is {self._in_a_row} failure(s) in a row, and "
                f"env_retries is {self._spec.env_retries}. Raise env_retries to build the env "
                "again and continue, or step_timeout if it is only slow."
            ) from None
        if self._name not in _reported:  # Else a plain bug would be retried for ever, unseen.
            _reported.add(self._name)
            log.warning("%s %s\nIt is built again. Repeats are only counted.", self._name, failure)

    def _discard(self) -> None:
        """Closes the env. Its process is used again only if it has left no children."""
        built, self._built = self._built, False
        if built and self._process:
            with contextlib.suppress(EnvFailure):
                patience = 0 if self._unanswered else self._spec.step_timeout
                if self._ask("close", None, patience + _CLOSE_SECONDS):
                    return
        self._stop()

    def _start(self) -> None:
        if self._process:
            return
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                self._process = SupervisedProcess(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": ":".join(map(os.path.abspath, sys.path))},
                )
        except OSError as error:
            raise InputError(
                f"Cannot start a process for {self._name}: {error.strerror}. With step_timeout or "
                "env_retries each env has its own, so lower envs, or raise `ulimit -n` and `-u`."
            ) from None
        self._connection = Connection(ours.detach())
        self._unanswered = 0

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            if process.popen.returncode is None:
                process.stop(at_once=True)
                process.wait()
            self._connection.close()


class _RemoteGenerator:
    """Draws from an env's own generator, where a copy would give the same numbers each time."""

    def __init__(self, env: SubprocessEnv, name: str) -> None:
        self._env, self._name = env, name

    def __getattr__(self, method: str) -> Any:
        return lambda *args, **kwargs: self._env._insist("draw", (self._name, method, args, kwargs))


class _EnvServer:
    """The other end. Each method answers the request of its name."""

    env: Any = None

    def build(self, recipe: tuple[bytes, list[EnvCall]]) -> bool:
        """Returns whether the env asked for its index."""
        spec, seed, index = pickle.loads(recipe[0])
        seed_globals(seed)
        with building(index) as build:
            self.env = spec.make()
        self._seeder = SpaceSeeder(self.env)
        for call in recipe[1]:
            self.call(call)
        return build.has_asked

    def expose_masks(self, spec: bytes) -> None:
        pickle.loads(spec).expose_masks(self.env)

    def reset(self, kwargs: dict[str, Any]) -> Any:
        if (seed := kwargs.get("seed")) is not None:
            seed_globals(seed % 2**32)
            self._seeder.seed(seed)
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def call(self, call: EnvCall) -> Any:
        return call_method(self.env, *call)

    def get(self, name: str) -> tuple[str, Any]:
        for layer in (self.env, getattr(self.env, "unwrapped", None)):
            if hasattr(layer, name):
                value = getattr(layer, name)
                return ("method", None) if callable(value) else ("value", value)
        return "missing", None

    def set(self, pair: tuple[str, Any]) -> None:
        """On the layer that has the name, or else on the innermost."""
        layers = layers_of(self.env)
        setattr(next((x for x in layers if pair[0] in vars(x)), layers[-1]), *pair)

    def draw(self, call: tuple[str, str, Any, Any]) -> Any:
        name, method, args, kwargs = call
        return getattr(self.get(name)[1], method)(*args, **kwargs)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        return function(self.env)

    def close(self, _: None) -> bool:
        env, self.env = self.env, None
        close_env(env)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return True
        return False


def _serve(connection: Connection) -> None:
    adopt_orphans()  # A daemon that the env starts still counts as its child.
    os.set_inheritable(connection.fileno(), False)
    host, pack = _EnvServer(), functools.partial(dumps, name="what the env returned")
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Sent when the owner dies.
        while True:
            request, argument = connection.recv()
            try:
                with ForkGuard(), in_a_run():
                    value = getattr(host, request)(argument)
                reply = pack(("value", value))
            except (InputError, InvalidValue) as error:  # A rebuilt env would do the same.
                reply = pack(("refused", error))
            except Exception:
                reply = pack(("raised", traceback.format_exc().rstrip()))
            connection.send_bytes(reply)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    host.close(None)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
