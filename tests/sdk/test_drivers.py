"""The Runner from the outside: scripts, a REPL and a notebook, and how they end."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client import KernelManager

from process_watch import is_gone, until

IDLE_AND_BUSY = """
    import os, signal, sys
    from flame_sdk import Runner

    def stuck():
        signal.signal(signal.SIGTERM, signal.{on_sigterm})
        print(os.getpid())
        sum(range(10**14))

    runner = Runner(workers=2)
    print(runner.submit(runner.service(os.getpid), affinity="idle").get())
    runner.submit(runner.service(stuck), affinity="busy").get()
"""


def printed_pids(driver):
    return [int(driver.stdout.readline().split()[-1]) for _ in range(2)]


def test_a_script_needs_no_main_guard_and_no_close(run_driver):
    output = run_driver("""
        import dataclasses, os
        from flame_sdk import Runner

        @dataclasses.dataclass
        class Point:
            pid: int

        print("top")
        point = Runner().service(lambda: Point(os.getpid()))().get()
        print(type(point) is Point, point.pid)
    """)
    *words, pid = output.split()
    assert words == ["top", "True"]
    assert is_gone(int(pid))


def test_siblings_and_data_travel_and_an_edit_shows_in_the_next_run(run_driver):
    Path("project/assets").mkdir(parents=True)
    for version in "12":
        for name in ("early.py", "late.py", "assets/robot.xml"):
            Path("project", name).write_text(f"VERSION = {version}")
            os.utime(Path("project", name), (0, int(version)))
        output = run_driver("""
            import early
            from flame_sdk import Runner

            def versions():
                import late
                return early.VERSION, late.VERSION, open("assets/robot.xml").read()[-1]

            with Runner("same-name") as runner:
                print(*runner.service(versions)().get())
        """)
        assert output.split() == [version] * 3


def test_a_replacement_executor_runs_the_code_that_the_run_began_with(run_driver):
    Path("project").mkdir()
    Path("project/late.py").write_text("VERSION = 'old'")
    output = run_driver("""
        import os, pathlib
        from flame_sdk import Runner

        with Runner() as runner:
            pathlib.Path("project/late.py").write_text("VERSION = 'edited'")
            next(runner.select([runner.service(os._exit, retries=0)(1)]))
            print(runner.service(lambda: __import__("late").VERSION)().get())
    """)
    assert output == "old\n"


def test_a_traceback_names_the_projects_own_file_and_one_that_stayed_behind(start_driver):
    Path("project").mkdir()
    Path("project/.env").write_text("TOKEN=1")
    Path("project/settings.py").write_text("def read():\n    return open('.env').read()\n")
    _, errors = start_driver("""
        import settings
        from flame_sdk import Runner
        Runner().service(settings.read)().get()
    """).communicate()
    assert f'File "{Path.cwd()}/project/settings.py", line 2, in read\n    return open' in errors
    assert "add the line !.env to .flameignore" in errors


def test_executors_end_when_the_driver_is_killed(start_driver):
    driver = start_driver(IDLE_AND_BUSY.format(on_sigterm="SIG_IGN"))
    pids = printed_pids(driver)
    driver.kill()
    until(lambda: all(map(is_gone, pids)), seconds=15)


def test_ctrl_c_reaches_only_the_driver_and_leaves_no_executor(start_driver):
    driver = start_driver(IDLE_AND_BUSY.format(on_sigterm="SIG_DFL"))
    pids = printed_pids(driver)
    os.killpg(driver.pid, signal.SIGINT)
    _, errors = driver.communicate()
    assert errors.count("KeyboardInterrupt") == 1
    assert "[executor" not in errors
    assert all(map(is_gone, pids))


def test_a_forked_child_neither_uses_nor_ends_its_parents_runner(run_driver):
    output = run_driver("""
        import os, sys
        from flame_sdk import FlameError, Runner

        with Runner() as runner:
            service = runner.service(os.getpid)
            before = service().get()
            if os.fork() == 0:
                try:
                    service().get(timeout=20)
                except FlameError as error:
                    print(error)
                # A cluster client's own exit handlers do not survive a fork.
                (sys.exit if os.environ["FLAME_BACKEND"] == "local" else os._exit)(0)
            os.wait()
            print(service().get() == before)
    """)
    assert "fork" in output
    assert output.endswith("True\n")


def test_a_repl_sends_its_functions_and_their_redefinitions(driver_variables):
    typed = "from flame_sdk import Runner\nrunner = Runner()\n" + "".join(
        f"def scale(x):\n    return x * {factor}\n\nrunner.service(scale)(7).get()\n"
        for factor in (2, 3)
    )
    command = [sys.executable, "-i", "-q"]
    done = subprocess.run(
        command, input=typed, env=driver_variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.split()) == (0, ["14", "21"]), done.stderr


@pytest.fixture
def notebook(driver_variables, tmp_path):
    """Runs a cell in a real kernel, and returns what it shows."""
    kernel = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel(env=driver_variables | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = kernel.client()
    client.start_channels()

    def run(cell):
        shown = []
        client.execute_interactive(
            cell, timeout=60, output_hook=lambda m: shown.append(m["content"])
        )
        return "".join(content.get("text") or content.get("evalue", "") for content in shown)

    try:
        client.wait_for_ready(timeout=90)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_a_notebook_shows_output_and_source_lines_in_the_cell_that_waits(notebook):
    notebook("import warnings; warnings.filterwarnings('ignore', 'IProgress')")  # tqdm's, in Ray.
    assert notebook("from flame_sdk import Runner\nrunner = Runner()") == ""
    notebook("def invert(x):\n    print('inverting', x)\n    return 1 / x")
    shown = notebook("print(runner.service(invert)(4).get())")
    assert shown == "[executor 1] inverting 4\n0.25\n"
    assert "    return 1 / x" in notebook("runner.service(invert)(0).get()")
