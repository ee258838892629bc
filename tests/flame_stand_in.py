"""What flamepy talks to where Flame's servers are not installed: one node, on loopback.

    python flame_stand_in.py CPUS CACHE_MEGABYTES [newer]

With `newer` it looks like Flame 0.7 at first contact: its cache is a gRPC server that does not know
Arrow Flight, and its template runs another module.

It has the hazards seen on Flame 0.6.0:
- A message to the session manager is at most 4 MiB, and the cache drops its oldest objects.
- A task may run twice: here every seventh does. On SIGUSR1 the node loses its workers, as after a
  restart of its executor manager, and their tasks run again on new ones.
- On SIGHUP the executor manager is killed and back at once. A task that one of its workers takes
  runs until it is failed, and its first worker stays until it is unbound, both at the next port.
- The processes of workers that have seen the session manager restart (SIGWINCH) are never ended.
- A worker's name, and so its socket's, is used again. Any file there is taken for the socket. If
  nothing listens on it, the binding fails and the folder is deleted, but the process is left.
- A session may get workers past its max_instances, which take its tasks too: here on SIGUSR2.
- A session that does not fit waits for ever. So does one whose worker opens no socket, or has
  failed to bind five times.
- A worker that has died stays bound, fails every task, and never gives its room back.
- A session with a running task cannot be closed, nor an application with an open one removed.
  Pending tasks become Cancelled, which flamepy cannot parse.
- A closed session stays until it is deleted, even once its application is gone. Flame hides such a
  one until its session manager restarts.
- A worker that gets no task for its application's delay_release is ended.
"""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pyarrow
from flamepy.proto import frontend_pb2_grpc, shim_pb2, shim_pb2_grpc
from flamepy.proto import types_pb2 as proto
from pyarrow import flight

HOME = Path(os.environ["FLAME_HOME"])
PYTHON = ["run", "--python", "python${FLAME_PYTHON_VERSION}", "python"]


def now():
    return int(time.time() * 1000)


class Cache(flight.FlightServerBase):
    def __init__(self, most_bytes):
        super().__init__(os.environ["FLAME_CACHE_ENDPOINT"])
        self._most_bytes, self._objects, self._lock = most_bytes, OrderedDict(), threading.Lock()

    def do_put(self, context, descriptor, reader, writer):
        table = reader.read_all()
        with self._lock:
            self._objects[key := descriptor.path[0].decode()] = table
            self._objects.move_to_end(key)
            while sum(each.nbytes for each in self._objects.values()) > self._most_bytes:
                self._objects.popitem(last=False)
        writer.write(pyarrow.py_buffer(b"stored"))

    def do_get(self, context, ticket):
        with self._lock:
            if (key := ticket.ticket.decode().partition(":")[0]) not in self._objects:
                raise pyarrow.ArrowKeyError(f"object <{key}> not found")
            self._objects.move_to_end(key)
            return flight.RecordBatchStream(self._objects[key])

    def do_action(self, context, action):
        prefix = action.body.to_pybytes().decode().removesuffix("/*") + "/"
        with self._lock:
            for key in [key for key in self._objects if f"{key}/".startswith(prefix)]:
                del self._objects[key]
        return [b"OK"]

    def list_actions(self, context):
        return [("DELETE", "Deletes the objects under a key")]

    def list_flights(self, context, criteria):
        for key, table in list(self._objects.items()):
            described = pyarrow.schema([]), flight.FlightDescriptor.for_path(key)
            yield flight.FlightInfo(*described, [flight.FlightEndpoint(key, [])], -1, table.nbytes)


class Session:
    def __init__(self, name, spec):
        status = {"creation_time": now()}
        self.message = proto.Session(metadata={"id": name}, spec=spec, status=status)
        self.name, self.spec, self.status = name, self.message.spec, self.message.status
        self.tasks, self.pending, self.failures = [], deque(), 0

    def fail_binding(self, message):
        self.failures += 1
        self.status.events.add(code=1001, message=message)
        if self.failures == 5:
            self.status.events.add(code=1002, message="Session retry limit reached")

    def count(self, state):
        return sum(task.status.state == state for task in self.tasks)

    def described(self):
        self.status.pending = len(self.pending)
        return self.message


class Cluster(frontend_pb2_grpc.FrontendServicer):
    def __init__(self, cpus, module):
        gpus = len(re.findall(r"\d+", os.environ["CUDA_VISIBLE_DEVICES"]))
        self.room = {"cpu": cpus, "memory": 1 << 34, "gpu": gpus}
        self.changed = threading.Condition()
        self.applications, self.sessions, self.workers = {}, {}, {}
        self.numbers, self.idle_names = itertools.count(1), []
        arguments = [*PYTHON, "-m", module]
        self._add("flmrun", {"command": "${FLAME_HOME}/bin/uv", "arguments": arguments})

    def _add(self, name, spec):
        status = {"creation_time": now()}
        self.applications[name] = proto.Application(
            metadata={"name": name}, spec=spec, status=status
        )

    def _find(self, known, name, context):
        return known.get(name) or context.abort(grpc.StatusCode.NOT_FOUND, f"<{name}> not found")

    def _open(self, name, context):
        if (session := self._find(self.sessions, name, context)).status.state == proto.Closed:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"session <{name}> is not open")
        return session

    def RegisterApplication(self, request, context):
        self._add(request.name, request.application)
        return proto.Result()

    def GetApplication(self, request, context):
        return self._find(self.applications, request.name, context)

    def ListApplication(self, request, context):
        return proto.ApplicationList(applications=list(self.applications.values()))

    def UnregisterApplication(self, request, context):
        with self.changed:
            own = [s for s in self.sessions.values() if s.spec.application == request.name]
            if any(session.status.state == proto.Open for session in own):
                context.abort(grpc.StatusCode.INTERNAL, "application still has open sessions")
            self.applications.pop(request.name, None)
        return proto.Result()

    def ListNodes(self, request, context):
        status = {"state": proto.Ready, "allocatable": self.room}
        return proto.NodeList(nodes=[{"metadata": {"name": "node0"}, "status": status}])

    def ListExecutor(self, request, context):
        return proto.ExecutorList(executors=[w.message for w in list(self.workers.values())])

    def CreateSession(self, request, context):
        self._find(self.applications, request.session.application, context)
        with self.changed:
            session = self.sessions[request.session_id] = Session(
                request.session_id, request.session
            )
            self.place()
        return session.described()

    def GetSession(self, request, context):
        return self._find(self.sessions, request.session_id, context).described()

    def OpenSession(self, request, context):
        return self._open(request.session_id, context).described()

    def ListSession(self, request, context):
        return proto.SessionList(sessions=[s.described() for s in list(self.sessions.values())])

    def CloseSession(self, request, context):
        with self.changed:
            session = self._find(self.sessions, request.session_id, context)
            if session.count(proto.Running):
                context.abort(grpc.StatusCode.INTERNAL, "Cannot close session with running tasks")
            session.status.state = proto.Closed
            while session.pending:
                session.pending.pop().status.state = proto.Cancelled
            self.changed.notify_all()
        return session.described()

    def DeleteSession(self, request, context):
        with self.changed:
            if self._find(self.sessions, request.session_id, context).status.state == proto.Open:
                context.abort(grpc.StatusCode.INTERNAL, "Cannot delete open session")
            return self.sessions.pop(request.session_id).described()

    def CreateTask(self, request, context):
        with self.changed:
            session = self._open(request.task.session_id, context)
            metadata, status = {"id": str(len(session.tasks) + 1)}, {"creation_time": now()}
            session.tasks.append(
                task := proto.Task(metadata=metadata, spec=request.task, status=status)
            )
            session.pending.append(task)
            self.place()
            self.changed.notify_all()
            return proto.Task(metadata=metadata, status=status)

    def GetTask(self, request, context):
        return self._find(self.sessions, request.session_id, context).tasks[
            int(request.task_id) - 1
        ]

    def ListTask(self, request, context):
        yield from self._find(self.sessions, request.session_id, context).tasks

    def WatchTask(self, request, context):
        task = self.GetTask(request, context)
        with self.changed:
            has_ended = self.changed.wait_for(lambda: task.status.state >= proto.Succeed, 3)
        yield from [task] * has_ended

    def complete_task(self, request, context):
        name, result = request[2 : 2 + request[1]], request[4 + request[1] :]
        with self.changed:
            worker = self._find(self.workers, name.decode(), context)
            worker.complete_task(proto.TaskResult.FromString(result))
        return b""

    def unbind_executor(self, request, context):
        with self.changed:
            self._find(self.workers, request[2:].decode(), context).end()
        return b""

    def place(self):
        for session in self.sessions.values():
            held = [session, *(worker.session for worker in self.workers.values())]
            needs = {name: sum(getattr(s.spec.resreq, name) for s in held) for name in self.room}
            fits = all(needs[name] <= most for name, most in self.room.items())
            is_due = (session.pending or session.spec.min_instances) and not session.status.state
            is_due = is_due and session.failures < 5 and session.spec.resreq.ByteSize()
            if is_due and fits and session not in held[1:]:
                Worker(self, session)

    def add_surplus(self, *_):
        with self.changed:
            for worker in list(self.workers.values()):
                Worker(self, worker.session)

    def restart_manager(self, *_):
        with self.changed:
            for number, worker in enumerate(self.workers.values()):
                worker.has_manager, worker.is_missed = False, number == 0
                worker.manager.kill()
                worker.manager.wait()

    def restart_session_manager(self, *_):
        with self.changed:
            for worker in self.workers.values():
                worker.is_kept = True

    def drop_workers(self, *_):
        with self.changed:
            for worker in list(self.workers.values()):
                worker.end()


class Worker:
    def __init__(self, cluster, session):
        self.cluster, self.session, self.task = cluster, session, None
        self.application = spec = cluster.applications[session.spec.application].spec
        self.has_manager = True
        self.is_abandoned = self.is_kept = self.is_missed = False
        name = cluster.idle_names.pop() if cluster.idle_names else f"worker{next(cluster.numbers)}"
        resreq, status = {"resreq": session.spec.resreq}, {"session_id": session.name}
        marker = session.spec.resreq.gpu and next(HOME.glob("small worker *"), None)
        if marker:  # As an idle one of another session may be.
            marker.unlink()
            resreq = {"resreq": {"cpu": 1}}
        status["state"] = proto.ExecutorBinding
        self.message = proto.Executor(metadata={"id": name}, spec=resreq, status=status)
        self.folder, self.socket = HOME / name, HOME / f"{name}.sock"
        self.folder.mkdir(exist_ok=True)
        env = os.environ | {each.name: each.value for each in spec.environments}
        env |= {"CUDA_VISIBLE_DEVICES": ""} if marker else {}
        env["FLAME_INSTANCE_ENDPOINT"] = str(self.socket)
        env["PYTHONPATH"] = f"{HOME}/lib/python{env['FLAME_PYTHON_VERSION']}/site-packages"
        command = [
            re.sub(r"\$\{?(\w+)\}?", lambda found: env.get(found[1], found[0]), word)
            for word in (spec.command, *spec.arguments)
        ]
        as_parent = "bash", "--norc", "-c", '"$@"; exit', "manager"
        with (self.folder / f"{name}.err").open("w") as log:
            self.manager = subprocess.Popen(
                [*as_parent, *command], cwd=self.folder, env=env, stderr=log, process_group=0
            )
        cluster.workers[name] = self
        threading.Thread(target=self.live, daemon=True).start()

    def live(self):
        while not self.socket.exists() and self.is_bound():
            time.sleep(0.01)
        # Else gRPC would remember that an earlier socket of this name refused it.
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"unix://{self.socket}", options) as channel:
            instance = shim_pb2_grpc.InstanceStub(channel)
            try:
                entered = shim_pb2.SessionContext(session_id=self.session.name)
                failure = instance.OnSessionEnter(entered).message
            except grpc.RpcError:
                self.is_abandoned = True
                failure = f"failed to connect to service at <{self.socket}>: transport error"
            if failure:
                self.session.fail_binding(failure)
            else:
                self.message.status.state = proto.ExecutorBound
                while task := self.take_task():
                    self.run_task(instance, task)
                while self.is_bound() and self.has_manager:
                    self.message.status.state = proto.ExecutorUnbinding
                    with contextlib.suppress(grpc.RpcError):
                        instance.OnSessionLeave(proto.EmptyRequest())
                        break
                    time.sleep(0.1)
        with self.cluster.changed:
            if not self.is_missed:
                self.end()

    def is_bound(self):
        return self.cluster.workers.get(self.message.metadata.id) is self

    def take_task(self):
        session, seconds = self.session, self.application.delay_release
        with self.cluster.changed:
            self.cluster.changed.wait_for(lambda: session.pending or session.status.state, seconds)
            if session.pending and self.is_bound():
                self.task = session.pending.popleft()
                self.task.status.state = proto.Running
        return self.task

    def run_task(self, instance, task):
        given = shim_pb2.TaskContext(session_id=self.session.name, input=task.spec.input)
        try:
            for _ in range(1 + (int(task.metadata.id) % 7 == 0)):
                result = instance.OnTaskInvoke(given) if self.has_manager else None
        except grpc.RpcError as error:
            result = proto.TaskResult(return_code=-1, message=error.details())
        with self.cluster.changed:
            if self.has_manager:
                self.complete_task(result)
            self.cluster.changed.wait_for(lambda: not self.task)

    def complete_task(self, result):
        if task := self.task:
            task.spec.output, self.task = result.output, None
            task.status.state = proto.Failed if result.return_code else proto.Succeed
            task.status.events.add(code=task.status.state, message=result.message)
            self.cluster.changed.notify_all()

    def end(self):
        if self.is_bound():
            del self.cluster.workers[self.message.metadata.id]
            if self.has_manager and not self.is_kept:
                self.clean_up()
            self.cluster.idle_names.append(self.message.metadata.id)
            if task := self.task:
                task.status.state, self.task = proto.Pending, None
                self.session.pending.appendleft(task)
            self.cluster.place()

    def clean_up(self):
        if not self.is_abandoned:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.manager.pid, signal.SIGTERM)
            self.manager.wait()
        self.socket.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


if __name__ == "__main__":
    is_newer = "newer" in sys.argv
    cluster = Cluster(int(sys.argv[1]), "flamepy.app.runpy" if is_newer else "flamepy.runner.runpy")
    signal.signal(signal.SIGUSR1, cluster.drop_workers)
    signal.signal(signal.SIGUSR2, cluster.add_surplus)
    signal.signal(signal.SIGHUP, cluster.restart_manager)
    signal.signal(signal.SIGWINCH, cluster.restart_session_manager)
    server = grpc.server(ThreadPoolExecutor(64))
    frontend_pb2_grpc.add_FrontendServicer_to_server(cluster, server)
    calls = {
        "CompleteTask": grpc.unary_unary_rpc_method_handler(cluster.complete_task),
        "UnbindExecutor": grpc.unary_unary_rpc_method_handler(cluster.unbind_executor),
    }
    backend = grpc.method_handlers_generic_handler("flame.v1.Backend", calls)
    server.add_generic_rpc_handlers([backend])
    port = int(os.environ["FLAME_ENDPOINT"].rpartition(":")[2])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.add_insecure_port(f"127.0.0.1:{port + 1}")
    if is_newer:
        server.add_insecure_port(os.environ["FLAME_CACHE_ENDPOINT"].removeprefix("grpc://"))
    else:
        cache = Cache(int(sys.argv[2]) << 20)
    server.start()
    server.wait_for_termination()
