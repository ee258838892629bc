"""The Flame back end. Only this package imports flamepy.

A Runner is an application, and each executor has a session with one worker. A worker runs one
task at a time, so the two ends take turns: each task carries bytes to the executor, and returns
what the executor has sent since the last.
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
