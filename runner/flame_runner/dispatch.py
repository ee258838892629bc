"""Gives calls to executors, and sees that every call ends, whatever becomes of them."""

import asyncio
import concurrent.futures
import contextvars
import functools
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from flame_runner.backends import Backend, Events
from flame_runner.callbacks import CallbackThread
from flame_runner.calls import Call, ExecutorId, Service
from flame_runner.channel import Message
from flame_runner.errors import (
    CallTimeoutError,
    CancelledError,
    ExecutorLostError,
    FlameError,
    FlameErrorCode,
    SetupError,
)
from flame_runner.logs import DriverSettings, handle_record
from flame_runner.pools import ExecutorGroup, ExecutorPool, ExecutorSlot, is_gone

_TICK_SECONDS = 0.1
_MAX_FAILED_STARTS = 10
_WITHDRAWAL_SECONDS = 1.0
"""How long a call that is no longer wanted may run on, since to stop it costs its executor."""

log = logging.getLogger("flame")


class Dispatcher:
    """Public methods may be called from any thread. The others run on the dispatch thread."""

    def __init__(
        self, backend: Backend, workers: int | None, most: int, explain: Callable[[str], str]
    ) -> None:
        self._backend = backend
        self._explain = explain
        try:
            self._pool = ExecutorPool(backend, workers, most, self._events_of)
        except BaseException:
            backend.close()
            raise
        self._group_of: dict[Service, ExecutorGroup] = {}
        self._inbox: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()
        self._callbacks = CallbackThread()
        self._log_settings = DriverSettings()
        self._woken = False
        self._closing: FlameError | None = None
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(self._on_bug)
        # Not the caller's context, by which Jupyter would send all output to this one cell.
        self._context = contextvars.Context()
        self._loop.call_soon(self._tick, context=self._context)
        self._thread = threading.Thread(target=self._run, name="flame-dispatch", daemon=True)
        self._thread.start()

    @property
    def workers(self) -> int:
        return self._pool.workers

    def add(self, service: Service) -> None:
        """Finds a service its executors. Raises if its needs can never be met."""
        refusal: concurrent.futures.Future[FlameError | None] = concurrent.futures.Future()
        self._post(lambda: refusal.set_result(self._add(service)))
        while self._thread.is_alive() and not refusal.done():
            concurrent.futures.wait([refusal], timeout=_TICK_SECONDS)
        if error := (refusal.result() if refusal.done() else self._closing):
            raise error

    def ready(self, service: Service) -> list[ExecutorId]:
        """The service's executors that have started, and have not been told to stop."""
        group = self._group_of.get(service)
        return [executor for slot in (group.slots if group else ()) if (executor := slot.executor)]

    def submit(self, call: Call) -> None:
        self._post(self._accept, call)
        if self._closing:
            call.finish(self._closing)

    def call_back(self, callback: Callable[[], object], call: Call) -> None:
        self._callbacks.add(callback, call)

    def cancel(self, call: Call, spare_running: bool = False) -> bool:
        cancelled = call.cancel(spare_running)
        if cancelled:
            self._post(self._abandon, call)
        return cancelled

    def withdraw(self, calls: list[Call], then: Callable[[], None]) -> None:
        """Cancels calls, the running ones after a moment. Safe in a finalizer: it takes no lock."""
        self._post(self._withdraw, calls, then)

    def remove(self, service: Service) -> None:
        self._post(self._remove, service)

    def close(self) -> None:
        """Cancels what is unfinished, and returns once executors and callbacks have ended."""
        self._post(self._close, CancelledError("The Runner was closed before this call ended."))
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self._callbacks.join()

    def _run(self) -> None:
        self._loop.run_forever()
        self._drain()
        self._loop.close()
        self._backend.close()

    def _post(self, action: Callable[..., Any], *args: Any) -> None:
        self._inbox.append((action, args))
        if not self._woken:  # A burst of calls costs one wake-up. The tick covers a lost one.
            self._woken = True
            try:
                self._loop.call_soon_threadsafe(self._drain, context=self._context)
            except RuntimeError:  # The loop has closed.
                self._inbox.clear()

    def _drain(self) -> None:
        self._woken = False
        for _ in range(len(self._inbox)):
            action, args = self._inbox.popleft()
            action(*args)

    # Services

    def _add(self, service: Service) -> FlameError | None:
        try:
            if not self._closing:
                self._group_of[service] = self._pool.group_for(service)
        except SetupError as error:
            return error
        return self._closing

    def _remove(self, service: Service) -> None:
        if (group := self._group_of.pop(service, None)) is None:
            return
        error = CancelledError(f"The service {service.name} was closed before this call ended.")
        service.end_calls(error)
        group.services -= 1
        if not group.services and group is not self._pool.groups[0]:
            group.owner = service  # No new service may join a group that is on its way out.
            group.fail(error)
        for slot in group.slots:
            if slot.call and slot.call.service is service:
                slot.stop(at_once=False)
            elif service.id in slot.services:
                slot.closed_services.append(service.id)
                self._feed(slot)

    # Calls

    def _accept(self, call: Call) -> None:
        waiting = {source for source in call.inputs.values() if not source.done}
        call.awaited = len(waiting)
        if call.service.stateful or not waiting or call.service not in self._group_of:
            self._enqueue(call)
        for source in waiting:
            source.watch(lambda _: self._post(self._unblock, call))

    def _unblock(self, call: Call) -> None:
        call.awaited -= 1
        if call.awaited:
            return
        if not call.service.stateful:
            self._enqueue(call)
        elif group := self._group_of.get(call.service):
            self._offer(group)

    def _enqueue(self, call: Call) -> None:
        group = self._group_of.get(call.service)
        if group is None:
            call.finish(self._closing or CancelledError(f"{call.service.name} was closed."))
        elif group.failure:
            call.finish(group.failure)
        elif isinstance(call.affinity, ExecutorId) and call.affinity not in self.ready(
            call.service
        ):
            call.finish(ExecutorLostError(f"{call.affinity.name} has gone"))
        else:
            group.queue_for(call).append(call)
            self._offer(group)

    def _offer(self, group: ExecutorGroup) -> None:
        for slot in group.slots:
            if slot.call is None and (group.queue or slot.queue):
                self._feed(slot)
        if group.needs:
            self._pool.fill(group)

    def _feed(self, slot: ExecutorSlot) -> None:
        if slot.call or not slot.ready or not slot.link:
            return
        while slot.closed_services:
            slot.link.send(Message("drop", (slot.closed_services.pop(),)))
        if freed := slot.borrowed.freed:
            slot.link.send(Message("free", tuple(freed.popleft() for _ in range(len(freed)))))
        while call := slot.group.take(slot):
            if request := call.start(with_service=call.service.id not in slot.services):
                slot.services.add(call.service.id)
                slot.call = call
                slot.begin_wait()
                if (settings := self._log_settings.current()) is not slot.log_settings:
                    slot.log_settings = settings
                    slot.link.send(settings)
                slot.link.send(slot.borrowed.sending(request))
                return

    def _withdraw(self, calls: list[Call], then: Callable[[], None]) -> None:
        def stop_the_rest() -> None:
            for call in calls:
                self.cancel(call)
            then()

        for call in calls:
            self.cancel(call, spare_running=True)
        if all(call.done for call in calls):
            then()
        else:
            self._loop.call_later(_WITHDRAWAL_SECONDS, stop_the_rest)

    def _abandon(self, call: Call) -> None:
        if group := self._group_of.get(call.service):
            for slot in group.slots:
                if slot.call is call:
                    slot.stop(at_once=False)
            self._offer(group)

    # Executors

    def _events_of(self, slot: ExecutorSlot) -> Events:
        on_message = functools.partial(self._on_message, slot)
        return Events(self._loop, on_message, functools.partial(self._on_exit, slot))

    def _on_message(self, slot: ExecutorSlot, message: Message) -> None:
        slot.borrowed.received(message)
        if message.kind in ("result", "error"):
            self._on_reply(slot, message)
        elif message.kind == "log":
            handle_record(message, slot.name, self._explain)
        elif message.kind == "release":
            slot.borrowed.release(message.fields)
        elif message.kind == "hello":
            self._on_hello(slot, message.fields[0])
        elif slot.link:
            slot.link.send(slot.borrowed.answer(message))

    def _on_reply(self, slot: ExecutorSlot, reply: Message) -> None:
        call = slot.call
        if call and reply.fields[0] == call.id:
            slot.call = None
            self._feed(slot)
            call.answer(reply, slot.name, self._explain)
        elif not slot.stopping:
            log.warning("%s answered a call that it was not running, so it is stopped.", slot.name)
            slot.stop(at_once=True)

    def _on_hello(self, slot: ExecutorSlot, version: tuple[int, ...]) -> None:
        if version[:2] != sys.version_info[:2]:
            theirs, ours = ("{}.{}".format(*v) for v in (version, sys.version_info))
            slot.group.fail(
                SetupError(
                    f"{slot.name} runs Python {theirs} and the driver Python {ours}, but pickled "
                    "code runs only on its own minor version. Use the same one for both."
                )
            )
        slot.ready, slot.ready_since, slot.failed_starts = not slot.stopping, time.monotonic(), 0
        slot.group.rebalance()
        self._feed(slot)

    def _on_exit(self, slot: ExecutorSlot, how: str, output: str) -> None:
        group, call, had_state = slot.group, slot.call, bool(slot.services)
        never_started = not slot.ready and not slot.stopping
        slot.clear()
        lost = f"{slot.name} {how}"
        if never_started:
            slot.failed_starts += 1
            if "was killed" not in how or slot.failed_starts >= _MAX_FAILED_STARTS:
                group.fail(SetupError(f"{lost} while starting. Its last output:\n{output}"))
        elif group.owner and group.owner.stateful and had_state:
            group.fail(
                ExecutorLostError(
                    f"The state of {group.owner.name} is lost: its {lost}. "
                    "Create the service again, from state that you have saved."
                )
            )
        for held in filter(None, [call, *slot.queue]):
            if isinstance(held.affinity, ExecutorId):
                held.finish(ExecutorLostError(lost))
        if call and not call.done:
            self._retry(slot, call, lost)
        if group.may_have_gaps:
            group.reroute(slot.queue)
            self._offer(group)
        self._review_pool()

    def _retry(self, slot: ExecutorSlot, call: Call, lost: str) -> None:
        if slot.group.failure:
            call.finish(slot.group.failure)
        elif call.attempts > call.service.retries:
            call.finish(
                ExecutorLostError(
                    f"{call.label} lost its executor on each of {call.attempts} attempt(s); the "
                    f"last time, {lost}. Run it with workers=0 to see the crash in this process."
                )
            )
        else:
            log.warning("%s during %s; trying it again.", lost, call.label)
            call.running = False
            slot.group.queue_for(call).appendleft(call)
            self._offer(slot.group)

    def _review_pool(self) -> None:
        if self._closing and all(map(is_gone, self._pool.groups)):
            self._loop.stop()
        self._pool.review()

    def _tick(self) -> None:
        self._loop.call_later(_TICK_SECONDS, self._tick)
        self._drain()
        for group in self._pool.groups:
            for slot in group.slots:
                self._check_time(slot)
                self._feed(slot)
        self._review_pool()

    def _check_time(self, slot: ExecutorSlot) -> None:
        call = slot.call
        if not slot.link or slot.link.is_waiting or slot.stopping:
            return
        if call.done if call else slot.ready:
            return
        seconds = time.monotonic() - slot.busy_since
        if call and (limit := call.service.timeout) is not None and seconds > limit:
            call.finish(
                CallTimeoutError(
                    f"{call.label} passed its time limit of {limit:g} s, so {slot.name} was "
                    "stopped. Raise the timeout if the call is only slow."
                )
            )
            slot.stop(at_once=True)
        elif seconds > slot.report_after:
            awaited = f"{call.label} on {slot.name}" if call else f"{slot.name} to start"
            log.warning("Still waiting for %s after %d s.", awaited, seconds)
            slot.report_after *= 2

    def _close(self, error: FlameError) -> None:
        self._closing = self._closing or error
        for service in self._group_of:
            service.end_calls(self._closing)
        for group in self._pool.groups:
            group.fail(self._closing)
        self._group_of.clear()
        self._review_pool()

    def _on_bug(self, _: object, context: dict[str, Any]) -> None:
        """Even a fault in this thread must end the calls, rather than leave them waiting."""
        fault = context.get("exception") or context["message"]
        log.error("The Runner's dispatch thread failed.", exc_info=context.get("exception"))
        self._close(FlameError(FlameErrorCode.INTERNAL, f"The Runner failed: {fault!r}"))
