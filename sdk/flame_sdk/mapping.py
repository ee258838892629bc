"""`Runner.map`: a window of calls that slides along a stream of arguments."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

from flame_runner.calls import Call
from flame_sdk.futures import Dispatch, ObjectFuture

CALLS_PER_WORKER = 4
"""Enough that the other executors have work while the oldest call, which is slow, is awaited."""


def results_in_order(
    submit: Callable[[int, tuple[Any, ...]], ObjectFuture],
    rows: Iterator[tuple[Any, ...]],
    buffersize: int | None,
    dispatch: Dispatch,
    clean_up: Callable[[], None],
) -> Generator[Any, None, None]:
    """Yields None, and then the value of `submit(index, row)` for each row.

    The caller takes that None: a generator that has not begun would not clean up when closed.
    """
    numbered = enumerate(rows)
    in_flight: deque[ObjectFuture] = deque()
    has_more = True
    failure: Exception | None = None
    try:
        yield None
        while True:
            # Worked out each time, since a cluster may grow.
            bound = buffersize or max(CALLS_PER_WORKER * dispatch.workers, 1)
            while has_more and len(in_flight) < bound:
                try:
                    in_flight.append(submit(*next(numbered)))
                except StopIteration:
                    has_more = False
                except Exception as error:  # It waits for its turn, behind the earlier items.
                    has_more, failure = False, error
            if not in_flight:
                break
            in_flight[0].wait()  # It stays in flight, to be cancelled if the wait is interrupted.
            yield in_flight.popleft().get()
        if failure:
            raise failure
    finally:
        left: list[Call] = [future._call for future in in_flight]
        dispatch.withdraw(left, then=clean_up)
