"""Records a traced step as a CUDA graph, which launches all of its kernels in one call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from flame_rl.nn.guards import NotStatic
from flame_rl.nn.tracing import Program

_WARM_UPS = 3


def capture(program: Program, state: Sequence[Tensor], examples: Sequence[Tensor]) -> Program:
    """A program that replays `program`. The state and the generators are left as they were.

    Raises NotStatic unless a replay gives the bits that `program` does. A replay reads fixed
    addresses, so for a state that is elsewhere, `program` itself is run.
    """
    inputs = [tensor.clone() for tensor in examples]
    with _restored(state):
        replay, outputs = _record(lambda: program(state, inputs))
    addresses = list(map(Tensor.data_ptr, state))

    def replayed(present: Sequence[Tensor], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if list(map(Tensor.data_ptr, present)) != addresses:
            return program(present, tensors)
        torch._foreach_copy_(inputs, list(tensors))
        replay()
        return [output.clone() for output in outputs]

    outcomes = []
    for way in (program, replayed):
        with _restored(state):
            results = way(state, [tensor.clone() for tensor in examples])
            outcomes.append([tensor.detach().clone() for tensor in (*results, *state)])
    if not all(map(torch.equal, *outcomes)):
        raise NotStatic("a replay gave other numbers than the step itself")
    return replayed


def _record(run: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Libraries set themselves up in a first few calls, which must be on a stream of their own."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    # The outer context puts the stream back, which a failed capture would not.
    with (
        torch.cuda.stream(stream),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        outputs = run()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay, outputs


@contextlib.contextmanager
def _restored(state: Sequence[Tensor]) -> Iterator[None]:
    """In place, since the graph holds the tensors' addresses."""
    saved = [tensor.detach().clone() for tensor in state]
    try:
        with torch.random.fork_rng({tensor.device for tensor in state if tensor.is_cuda}):
            yield
    finally:
        for tensor, values in zip(state, saved, strict=True):
            tensor.detach().copy_(values)
