"""What flame_rl needs of the Runner beyond the public names. Programs must not rely on it."""

from flame_runner import __version__ as __version__
from flame_runner.blobs import dumps as dumps
from flame_runner.calls import ExecutorId as ExecutorId
from flame_runner.errors import describe_exit as describe_exit
from flame_runner.errors import suggest as suggest
from flame_runner.objects import copy_object as copy_object
from flame_runner.processes import SupervisedProcess as SupervisedProcess
from flame_runner.resources import usable_cores as usable_cores
from flame_runner.resources import usable_memory as usable_memory
from flame_runner.segments import unnamed_file as unnamed_file
from flame_runner.supervisor import adopt_orphans as adopt_orphans
from flame_runner.tasks import ForkGuard as ForkGuard
from flame_sdk.services import ready_executors as ready_executors
