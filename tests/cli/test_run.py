import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from process_watch import is_gone, until
from wheelhouse import build_wheel, demo_libraries, wheels, write_files

__all__ = ["wheels"]

FLAME_RUN = [sys.executable, "-m", "flame_rl", "run"]
USES_DEMO = """
import sys, demo
from flame_sdk import Runner
with Runner(workers=1) as runner:
    print(demo.VERSION, runner.service(lambda: (demo.VERSION, sys.prefix))().get()[1] == sys.prefix)
"""


def flame_run(*arguments, status=0):
    done = subprocess.run([*FLAME_RUN, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def test_a_flat_project_runs_unbuilt_with_its_dependencies(wheels):
    build_wheel(wheels, "demo", "2")
    pyproject = '[project]\nname = "flat"\nversion = "0"\ndependencies = ["demo"]'
    write_files(
        "my project",
        {"pyproject.toml": pyproject, "main.py": USES_DEMO + "import model", "model.py": ""},
    )
    assert flame_run("my project") == "2 True\n"


def test_a_file_gets_its_inline_dependencies_from_a_local_path(wheels):
    build_wheel("app", "demo", "3")
    inline = '# /// script\n# dependencies = ["./demo-3-py3-none-any.whl"]\n# ///\n'
    write_files("app", {"job.py": inline + USES_DEMO})
    assert flame_run("app/job.py") == "3 True\n"
    assert len(list(Path(os.environ["FLAME_CACHE_DIR"]).glob("environments/*/bin"))) == 1


def test_isolated_hides_what_is_not_declared(wheels):
    write_files("app", {"main.py": "import flame_sdk, psutil"})
    assert "No module named 'psutil'" in flame_run("app", "--isolated", status=1)


def test_our_flags_reach_runners_and_the_rest_reach_the_program():
    program = "import sys, flame_sdk\nprint(flame_sdk.Runner().workers, __name__, *sys.argv[1:])"
    write_files("app", {"main.py": program})
    output = flame_run("app", "--lr", "-1", "--workers", "0", "-vh", "--work=3", "--", "--workers")
    assert output == "0 __main__ --lr -1 -vh --work=3 --workers\n"


def test_help_without_a_program_is_ours():
    assert "--isolated" in flame_run("-h")


def test_the_program_has_the_library_path_the_folder_and_the_exit_code(tmp_path):
    demo_libraries(tmp_path / "app/my libs")
    program = "import ctypes, sys\nopen('here', 'w')\nsys.exit(ctypes.CDLL('libdemo.so.1').demo())"
    write_files("app", {"main.py": program})
    flame_run("app", status=42)
    assert Path("here").exists()


def test_the_programs_own_error_has_its_traceback_and_none_of_ours():
    write_files("app", {"main.py": "def fail():\n    1 / 0\nfail()"})
    errors = flame_run("app", status=1)
    assert errors.count("File ") == errors.count("app/main.py") == 2


def test_a_failed_call_shows_only_the_remote_traceback():
    program = "import flame_sdk\nflame_sdk.Runner(workers=1).service(lambda: 1 / 0)().get()"
    write_files("app", {"main.py": program})
    errors = flame_run("app", status=1)
    assert errors.startswith("error: <lambda> raised ZeroDivisionError")
    assert errors.count("Traceback") == 1


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("ap", "Did you mean 'app'"),
        ("app", "has no main.py. Name one of: app/train.py"),
        ("app/notes.txt", "is not a Python file"),
        ("no/such/thing.py", "There is no program at"),
    ],
)
def test_a_bad_path_gets_one_line(path, words):
    write_files("app", {"train.py": "", "notes.txt": ""})
    [line] = flame_run(path, status=1).splitlines()
    assert words in line


def test_ctrl_c_during_set_up_is_quiet_and_leaves_nothing_running(wheels, tmp_path):
    mark = tmp_path / "pid"
    hang = f"import os, time\nos.symlink(str(os.getpid()), {str(mark)!r})\ntime.sleep(600)"
    build_wheel(wheels, "demo", files={"demo.py": hang})
    write_files("app", {"main.py": "", "requirements.txt": "demo"})
    with subprocess.Popen([*FLAME_RUN, "app"], stderr=subprocess.PIPE, text=True) as process:
        until(mark.is_symlink)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert is_gone(int(os.readlink(mark)))
