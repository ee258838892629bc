"""Attaches to a running Ray cluster, or says quickly why it cannot. It never starts one."""

import concurrent.futures
import logging
import os
import re
import socket
import threading

import ray
from ray._private import ray_constants

from flame_runner.errors import SetupError

CONNECT_SECONDS = 15.0
_START = "Start one with `ray start --head`, and give its address as --address HOST:PORT."

_UV_HOOK = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"

_lock = threading.Lock()
_users = 0
_own_address: str | None = None
"""Set while the connection is one that we made, and so must end."""


def attach(address: str | None) -> None:
    """A connection that the program already has is used as it is."""
    global _users, _own_address
    with _lock:
        if not ray.is_initialized():
            chosen = address or os.environ.get("RAY_ADDRESS") or "auto"
            _check_address(chosen)
            _connect(chosen)
            _own_address = chosen
        elif address not in (None, "auto", _own_address):
            _check_is_same(address)
        _users += 1


def detach() -> None:
    global _users, _own_address
    with _lock:
        _users -= 1
        if not _users and _own_address:
            _own_address = None
            ray.shutdown()


def require() -> None:
    """Comes before any use of Ray, which would start a cluster of its own if it had none."""
    if not ray.is_initialized():
        raise SetupError("Ray was shut down under an open Runner. Close the Runner first.")


def _check_address(address: str) -> None:
    if address == "auto":
        return
    if not (match := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)):
        raise SetupError(
            f"A Ray address is HOST:PORT of the head, such as 10.0.0.1:6379, not {address!r}. The "
            "driver must run on a node of the cluster, as under `ray job submit`."
        )
    try:  # Ray itself would try for minutes.
        socket.create_connection((match[1], int(match[2])), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise SetupError(f"There is no Ray cluster at {address} ({error}). {_START}") from None


def _check_is_same(address: str) -> None:
    present = ray.get_runtime_context().gcs_address
    host, _, port = address.rpartition(":")
    try:
        resolved = socket.gethostbyname(host)
    except OSError:
        resolved = host
    same_host = resolved.startswith("127.") or present in (address, f"{resolved}:{port}")
    if not (same_host and present.endswith(f":{port}")):
        raise SetupError(
            f"This program is connected to the Ray cluster at {present}, and cannot also use "
            f"{address}. Leave the address out, or call ray.shutdown() first."
        )


def _connect(address: str) -> None:
    """In a thread, which can be given up on, and from which Ray cannot take over SIGTERM."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def connect() -> None:
        # Under `uv run`, Ray would upload the working folder and install it for each actor, which
        # needs none of it. Ray reads the variable only at import, so its constant is set here.
        before = getattr(ray_constants, _UV_HOOK, False)
        setattr(ray_constants, _UV_HOOK, before and _UV_HOOK in os.environ)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)
        finally:
            setattr(ray_constants, _UV_HOOK, before)

    threading.Thread(target=connect, name="flame-ray-connect", daemon=True).start()
    where = "on this machine" if address == "auto" else f"at {address}"
    try:
        outcome.result(CONNECT_SECONDS)
    except TimeoutError:
        raise SetupError(
            f"No Ray cluster {where} took this driver within {CONNECT_SECONDS:g} s. Check that it "
            "is running, and that this machine is one of its nodes (`ray start --address`)."
        ) from None
    except Exception as error:
        reason = " ".join(str(error).split())
        if re.search("(?i)authenticat|AuthToken", f"{type(error).__name__} {reason}"):
            raise SetupError(
                f"The Ray cluster {where} wants an authentication token, and this driver's is "
                "missing or wrong. Set RAY_AUTH_MODE=token, and give the cluster's token in "
                "RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."
            ) from None
        if "Version mismatch" in reason:
            raise SetupError(
                f"Cannot join the Ray cluster {where} from {socket.gethostname()}. {reason} Use "
                "the same versions of Ray and Python on every node and in the driver."
            ) from None
        raise SetupError(f"There is no Ray cluster {where} ({reason:.200}). {_START}") from None
