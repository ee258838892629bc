"""The Flame back end. Only this package imports flamepy.

A Runner is an application, and each executor has a session with one worker. A worker runs one
task at a time, so the two ends take turns: each task carries bytes to the executor, and returns
what the executor has sent since the last.

These properties, seen on Flame 0.6.0, shape the design:

- Packages and failed installs are remembered by the application's name. The name is new each time,
  and there is no package. The worker's program travels as text, and fetches the job.
- A task may run twice, or on a new worker. Tasks are numbered. A worker repeats its last answer,
  and refuses a number that skips.
- The `drf` policy binds idle workers past `max_instances`. A surplus worker refuses to enter the
  session. Sessions that have no worker take turns to be given a task.
- An idle worker is bound whatever its size. Sessions of different sizes are placed one after the
  other, and one whose worker lacks its GPUs is opened anew.
- The room of a dead worker, or of one that never starts, is not taken back. A shell loop starts it
  again, or fails the binding.
- Tasks cannot be cancelled, and a running one keeps its session open. A task waits for the executor
  for a second at most.
- Nothing notices a dead driver. An idle driver sends empty tasks. Without any, a worker leaves and
  closes its session.
- Tasks are limited to 4 MiB, and the cache evicts. Messages over 2 kB go through the cache in parts
  of 8 MB, under two keys for each session.
- A stored object of 8 kB or more crosses the network once for each executor, and so do weights over
  128 kB.
- Flame keeps the room of workers whose executor manager is back within 30 s. The driver frees that
  of its own through the session manager's second port, the one after its address.
- Such a manager also misses Flame's first message. On a node that had no workers, the next one then
  never starts, and its room is lost.
"""

import flamepy

from flame_runner.errors import SetupError

# Checked here, since the modules of this package may not even import with another flamepy.
_version = getattr(flamepy, "__version__", "of an unknown version")
if not _version.startswith("0.6."):
    raise SetupError(
        f"flamepy {_version} is installed, and flame-rl works only with Flame 0.6. "
        'Run: pip install "flamepy>=0.6,<0.7", and use a cluster of that version.'
    )
