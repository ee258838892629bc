"""Where code runs: executors, dispatch, the object store and set-up. Programs use flame_sdk.

    caller's threads           dispatch thread              one per executor
    ----------------           ---------------              ----------------
    pickle a Call  --inbox-->  Dispatcher --back end-->     supervisor -> flame-env.sh -> executor
    wait on it     <-finish--  Store      <--result, object request, log record, output, exit--

Only the dispatch thread touches queues and executors, so there are no locks around them, and an
interrupt in the caller cannot leave them half changed. A future's callbacks have another thread.
"""

__version__ = "0.2.0"
__all__: list[str] = []
