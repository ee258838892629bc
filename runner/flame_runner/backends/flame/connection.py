"""Finds a Flame cluster as flamepy does and connects to it, or says quickly why it cannot."""

import functools
import os
from typing import Any
from urllib.parse import urlsplit

import flamepy
import grpc
from flamepy.proto.frontend_pb2 import DeleteSessionRequest
from flamepy.proto.frontend_pb2_grpc import FrontendStub

from flame_runner.backends.flame.boot import open_channel
from flame_runner.backends.flame.cache import CacheError, ObjectCache
from flame_runner.errors import SetupError

CALL_SECONDS = 10.0
"""The time limit of each call to the session manager. flamepy sets none."""
WATCH_SECONDS = 2.0
"""How long a task is watched before the driver looks up to see whether it should give up."""
_REMEDY = (
    "Give its session manager as --address HOST:PORT, or name it in FLAME_ENDPOINT or "
    "~/.flame/flame.yaml."
)


class _TimedStub:
    def __init__(self, channel: Any) -> None:
        for name, call in vars(FrontendStub(channel)).items():
            seconds = WATCH_SECONDS if name == "WatchTask" else CALL_SECONDS
            setattr(self, name, functools.partial(call, timeout=seconds))


class Client(flamepy.Connection):  # type: ignore[misc]
    """flamepy's connection to the session manager, with time limits and the call that it lacks."""

    def __init__(self, address: str, channel: Any) -> None:
        self._stub: Any = _TimedStub(channel)
        super().__init__(address, channel, self._stub)

    def delete_session(self, name: str) -> None:
        """Removes a closed session and the records of its tasks, unless it is gone already."""
        try:
            self._stub.DeleteSession(DeleteSessionRequest(session_id=name))
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                message = f"failed to delete session: {error.details()}"
                raise flamepy.FlameError(flamepy.FlameErrorCode.INTERNAL, message) from None


def connect(address: str | None, seconds: float) -> tuple[Client, ObjectCache, Any]:
    """The client, the cache, and the application that Python ones are modelled on.

    `seconds` is the time limit of each call to the cache.
    """
    try:
        context = flamepy.FlameContext()
    except Exception as error:
        raise SetupError(f"Cannot read ~/.flame/flame.yaml: {error!s:.300}") from None
    usual, chosen = _parse(context.endpoint), _parse(address or context.endpoint)
    if address and "://" not in address and chosen[1:] == usual[1:]:
        chosen = usual  # With its scheme.
    scheme, host, port = chosen
    cache_endpoint = context.cache_endpoint
    if chosen != usual and "FLAME_CACHE_ENDPOINT" not in os.environ:
        cache_endpoint = f"{'grpcs' if scheme == 'https' else 'grpc'}://{host}:9090"
    try:
        cache = ObjectCache(cache_endpoint, context.cache_tls, seconds)
        channel = open_channel(f"{host}:{port}", scheme == "https", context.tls)
    except (OSError, ValueError, KeyError) as error:
        raise SetupError(f"Cannot use Flame's settings: {error}") from None
    connection = Client(f"{scheme}://{host}:{port}", channel)
    try:
        template = _find_application(connection, context.runner.template)
        _check_cache(cache)  # Before the template, which a newer Flame has in another form.
        _check_template(template, context.runner.template, connection.addr)
        return connection, cache, template
    except BaseException:
        connection.close()
        cache.close()
        raise


def _parse(address: str) -> tuple[str, str, int]:
    try:
        url = urlsplit(address.strip() if "://" in address else f"http://{address.strip()}")
        if url.scheme in ("http", "https") and url.hostname and url.path in ("", "/"):
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
            return url.scheme, host, url.port or 8080
    except ValueError:
        pass
    raise SetupError(
        "A Flame address is HOST:PORT of the session manager, or https://HOST:PORT with TLS, "
        f"not {address!r}."
    )


def _find_application(connection: Any, name: str) -> Any:
    try:
        return connection.get_application(name)
    except flamepy.FlameError as error:
        reason = error.message.partition(": ")[2] or "it is no session manager of Flame 0.6"
        raise SetupError(
            f"There is no Flame cluster at {connection.addr} ({reason:.300}). {_REMEDY}"
        ) from None


def _check_cache(cache: ObjectCache) -> None:
    """Flame does not tell its version, but its cache gives a newer one away."""
    try:
        speaks_flight = cache.speaks_flight()
    except CacheError as error:
        raise SetupError(f"{error}\nName it in FLAME_CACHE_ENDPOINT.") from None
    if not speaks_flight:
        raise SetupError(
            f"The object cache at {cache.endpoint} does not speak Arrow Flight, as that of Flame "
            "0.7 and later does not. flame-rl works only with Flame 0.6: use a cluster of that "
            "version, or --backend ray. If this one is 0.6, name its cache in FLAME_CACHE_ENDPOINT."
        )


def _check_template(template: Any, name: str, address: str) -> None:
    if not template or template.arguments[-2:] != ["-m", "flamepy.runner.runpy"]:
        raise SetupError(
            f"The Flame cluster at {address} has no application {name!r} that runs "
            "`python -m flamepy.runner.runpy`, so there is no telling how its nodes start Python. "
            "Use a cluster of Flame 0.6, or name one as runner.template in ~/.flame/flame.yaml."
        )
