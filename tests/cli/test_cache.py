import subprocess
import sys

from typer.testing import CliRunner

from flame_rl.cli import app
from flame_runner.provision.cache import cache_folder
from wheelhouse import build_wheel, wheels, write_files

__all__ = ["wheels"]


def flame_cache(*arguments):
    result = CliRunner().invoke(app, ["cache", *arguments])
    assert result.exit_code == 0, result.output
    return result.output


def test_an_empty_cache_says_so(wheels):
    assert "holds nothing" in flame_cache("list")
    assert "Removed 0" in flame_cache("prune")


def test_prune_spares_an_environment_in_use_and_removes_it_once_its_program_is_killed(wheels):
    build_wheel(wheels, "demo")
    write_files("app", {"main.py": "print(flush=True); input()", "requirements.txt": "demo"})
    command = [sys.executable, "-m", "flame_rl", "run", "app"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        [line] = [line for line in flame_cache("list").splitlines() if "environments/" in line]
        assert "in use" in line
        assert "demo" in line
        assert "Removed 0 (0.0 MB), and kept 1 in use" in flame_cache("prune")
        program.kill()
    assert "Removed 0" in flame_cache("prune", "--days", "1")
    assert "Removed 1" in flame_cache("prune")
    assert list(cache_folder().glob("*/*")) == list(cache_folder().glob("libraries/*"))


def test_prune_removes_what_is_half_built_and_keeps_what_tasks_wrote(wheels):
    write_files(cache_folder(), {"environments/a/flame-owned": "", "written/b/result.txt": ""})
    assert "half built" in flame_cache("list")
    assert "Removed 1" in flame_cache("prune")
    assert (cache_folder() / "written/b/result.txt").exists()
