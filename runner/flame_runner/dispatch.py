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
from flame_runner.calls import Call, Service
from flame_runner.channel import Message
from flame_runner.errors import (
    CallTimeoutError,
    CancelledError,
    ExecutorLostError,
    FlameError,
    FlameErrorCode,
    SetupError,
)
from flame_runner.pools import Pool, Seat
from flame_runner.staffing import Staff, is_gone

_TICK_SECONDS = 0.1
_MAX_FAILED_STARTS = 10

log = logging.getLogger("flame")


class Dispatcher:
    """Public methods may be called from any thread. The others run on the dispatch thread."""

    def __init__(
        self, backend: Backend, workers: int | None, most: int, explain: Callable[[str], str]
    ) -> None:
        self._backend = backend
        self._explain = explain
        try:
            self._staff = Staff(backend, workers, most, self._events_of)
        except BaseException:
            backend.close()
            raise
        self._pool_of: dict[Service, Pool] = {}
        self._inbox: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()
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
        return self._staff.workers

    def add(self, service: Service) -> None:
        """Finds a service its executors. Raises if its needs can never be met."""
        refusal: concurrent.futures.Future[FlameError | None] = concurrent.futures.Future()
        self._post(lambda: refusal.set_result(self._add(service)))
        while self._thread.is_alive() and not refusal.done():
            concurrent.futures.wait([refusal], timeout=_TICK_SECONDS)
        if error := (refusal.result() if refusal.done() else self._closing):
            raise error

    def submit(self, call: Call) -> None:
        self._post(self._accept, call)
        if self._closing:
            call.finish(self._closing)

    def cancel(self, call: Call) -> bool:
        cancelled = call.cancel(CancelledError(f"{call.label} was cancelled."))
        if cancelled:
            self._post(self._abandon, call)
        return cancelled

    def remove(self, service: Service) -> None:
        self._post(self._remove, service)

    def close(self) -> None:
        """Cancels what is unfinished, and returns once every executor has gone."""
        self._post(self._close, CancelledError("The Runner was closed before this call ended."))
        if threading.current_thread() is not self._thread:
            self._thread.join()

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
                self._pool_of[service] = self._staff.pool_for(service)
        except SetupError as error:
            return error
        return self._closing

    def _remove(self, service: Service) -> None:
        if (pool := self._pool_of.pop(service, None)) is None:
            return
        error = CancelledError(f"The service {service.name} was closed before this call ended.")
        service.end_calls(error)
        pool.services -= 1
        if not pool.services and pool is not self._staff.pools[0]:
            pool.owner = service  # No new service may join a pool that is on its way out.
            pool.fail(error)
        for seat in pool.seats:
            if seat.call and seat.call.service is service:
                seat.stop(at_once=False)
            elif service.id in seat.services:
                seat.closed_services.append(service.id)
                self._feed(seat)

    # Calls

    def _accept(self, call: Call) -> None:
        waiting = {source for source in call.inputs.values() if not source.done}
        call.awaited = len(waiting)
        if call.service.stateful or not waiting or call.service not in self._pool_of:
            self._enqueue(call)
        for source in waiting:
            source.watch(lambda _: self._post(self._unblock, call))

    def _unblock(self, call: Call) -> None:
        call.awaited -= 1
        if call.awaited:
            return
        if not call.service.stateful:
            self._enqueue(call)
        elif pool := self._pool_of.get(call.service):
            self._offer(pool)

    def _enqueue(self, call: Call) -> None:
        pool = self._pool_of.get(call.service)
        if pool is None:
            call.finish(self._closing or CancelledError(f"{call.service.name} was closed."))
        elif pool.failure:
            call.finish(pool.failure)
        else:
            pool.queue_for(call).append(call)
            self._offer(pool)

    def _offer(self, pool: Pool) -> None:
        for seat in pool.seats:
            if seat.call is None and (pool.queue or seat.queue):
                self._feed(seat)
        if pool.needs:
            self._staff.fill(pool)

    def _feed(self, seat: Seat) -> None:
        if seat.call or not seat.ready or not seat.link:
            return
        while seat.closed_services:
            seat.link.send(Message("drop", (seat.closed_services.pop(),)))
        if freed := seat.loans.freed:
            seat.link.send(Message("free", tuple(freed.popleft() for _ in range(len(freed)))))
        while call := seat.pool.take(seat):
            if request := call.start(with_service=call.service.id not in seat.services):
                seat.services.add(call.service.id)
                seat.call = call
                seat.begin_wait()
                seat.link.send(seat.loans.sending(request))
                return

    def _abandon(self, call: Call) -> None:
        if pool := self._pool_of.get(call.service):
            for seat in pool.seats:
                if seat.call is call:
                    seat.stop(at_once=False)
            self._offer(pool)

    # Executors

    def _events_of(self, seat: Seat) -> Events:
        on_message = functools.partial(self._on_message, seat)
        return Events(self._loop, on_message, functools.partial(self._on_exit, seat))

    def _on_message(self, seat: Seat, message: Message) -> None:
        seat.loans.received(message)
        if message.kind in ("result", "error"):
            self._on_reply(seat, message)
        elif message.kind == "release":
            seat.loans.release(message.fields)
        elif message.kind == "hello":
            self._on_hello(seat, message.fields[0])
        elif seat.link:
            seat.link.send(seat.loans.answer(message))

    def _on_reply(self, seat: Seat, reply: Message) -> None:
        call = seat.call
        if call and reply.fields[0] == call.id:
            seat.call = None
            self._feed(seat)
            call.answer(reply, seat.name, self._explain)
        elif not seat.stopping:
            log.warning("%s answered a call that it was not running, so it is stopped.", seat.name)
            seat.stop(at_once=True)

    def _on_hello(self, seat: Seat, version: tuple[int, ...]) -> None:
        if version[:2] != sys.version_info[:2]:
            theirs, ours = ("{}.{}".format(*v) for v in (version, sys.version_info))
            seat.pool.fail(
                SetupError(
                    f"{seat.name} runs Python {theirs} and the driver Python {ours}, but pickled "
                    "code runs only on its own minor version. Use the same one for both."
                )
            )
        seat.ready, seat.ready_since, seat.failed_starts = not seat.stopping, time.monotonic(), 0
        seat.pool.welcome()
        self._feed(seat)

    def _on_exit(self, seat: Seat, how: str, output: str) -> None:
        pool, call, had_state = seat.pool, seat.call, bool(seat.services)
        never_started = not seat.ready and not seat.stopping
        seat.vacate()
        lost = f"{seat.name} {how}"
        if never_started:
            seat.failed_starts += 1
            if "was killed" not in how or seat.failed_starts >= _MAX_FAILED_STARTS:
                pool.fail(SetupError(f"{lost} while starting. Its last output:\n{output}"))
        elif pool.owner and pool.owner.stateful and had_state:
            pool.fail(
                ExecutorLostError(
                    f"The state of {pool.owner.name} is lost: its {lost}. "
                    "Create the service again, from state that you have saved."
                )
            )
        if call and not call.done:
            self._retry(seat, call, lost)
        if pool.may_have_gaps:
            pool.reroute(seat.queue)
            self._offer(pool)
        self._restaff()

    def _retry(self, seat: Seat, call: Call, lost: str) -> None:
        if seat.pool.failure:
            call.finish(seat.pool.failure)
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
            seat.pool.queue_for(call).appendleft(call)
            self._offer(seat.pool)

    def _restaff(self) -> None:
        if self._closing and all(map(is_gone, self._staff.pools)):
            self._loop.stop()
        self._staff.review()

    def _tick(self) -> None:
        self._loop.call_later(_TICK_SECONDS, self._tick)
        self._drain()
        for pool in self._staff.pools:
            for seat in pool.seats:
                self._check_time(seat)
                self._feed(seat)
        self._restaff()

    def _check_time(self, seat: Seat) -> None:
        call = seat.call
        if not seat.link or seat.link.is_waiting or seat.stopping:
            return
        if call.done if call else seat.ready:
            return
        seconds = time.monotonic() - seat.busy_since
        if call and (limit := call.service.timeout) is not None and seconds > limit:
            call.finish(
                CallTimeoutError(
                    f"{call.label} passed its time limit of {limit:g} s, so {seat.name} was "
                    "stopped. Raise the timeout if the call is only slow."
                )
            )
            seat.stop(at_once=True)
        elif seconds > seat.report_after:
            awaited = f"{call.label} on {seat.name}" if call else f"{seat.name} to start"
            log.warning("Still waiting for %s after %d s.", awaited, seconds)
            seat.report_after *= 2

    def _close(self, error: FlameError) -> None:
        self._closing = self._closing or error
        for service in self._pool_of:
            service.end_calls(self._closing)
        for pool in self._staff.pools:
            pool.fail(self._closing)
        self._pool_of.clear()
        self._restaff()

    def _on_bug(self, _: object, context: dict[str, Any]) -> None:
        """Even a fault in this thread must end the calls, rather than leave them waiting."""
        fault = context.get("exception") or context["message"]
        log.error("The Runner's dispatch thread failed.", exc_info=context.get("exception"))
        self._close(FlameError(FlameErrorCode.INTERNAL, f"The Runner failed: {fault!r}"))
