import os
from pathlib import Path

import pytest

from flame_runner.provision import snapshot
from flame_runner.provision.project import project_of
from flame_sdk import Runner, SetupError, TaskError
from wheelhouse import write_files


def sent(*names, root="project"):
    write_files("project", dict.fromkeys(names, ""))
    files = snapshot.take_snapshot(Path(root).absolute()).files
    return sorted(name for name in files if not name.endswith("ignore"))


def test_secrets_environments_and_runs_stay_behind():
    secrets = [".env", "conf/.env.prod", "server.pem", ".ssh/config", "id_ed25519"]
    made = ["env/pyvenv.cfg", "env/a.py", "runs/1/.flame", "runs/1/x", ".git/HEAD", "__pycache__/a"]
    assert sent("main.py", "assets/robot.xml", *secrets, *made) == ["assets/robot.xml", "main.py"]


def test_ignore_files_nest_and_flameignore_has_the_last_word():
    rules = {
        ".gitignore": "*.log\n/top.txt\nbuild/\n*.so\n",
        "inner/.gitignore": "!kept.log\n",
        ".flameignore": "docs/\n!*.so\n!.env\n",
    }
    write_files("project", rules)
    left = ["a.log", "top.txt", "build/a", "inner/b.log", "docs/a.md"]
    kept = [".env", "inner/kept.log", "inner/top.txt", "libdemo.so"]
    assert sent(*left, *kept) == kept


@pytest.mark.parametrize(("rules", "expected"), [("*.log", ["a.py"]), ("app/", ["a.log", "a.py"])])
def test_the_repositorys_rules_apply_unless_they_ignore_the_whole_project(rules, expected):
    write_files("project", {".git/HEAD": "", ".gitignore": rules})
    assert sent("app/a.py", "app/a.log", root="project/app") == expected


def test_links_are_followed_but_loops_and_special_files_are_not():
    write_files(".", {"project/main.py": "", "outside/data.xml": ""})
    for name, target in {"data": "../outside", "loop": ".", "broken": "absent"}.items():
        Path("project", name).symlink_to(target)
    os.mkfifo("project/pipe")
    assert sent() == ["data/data.xml", "main.py"]


def test_a_large_project_is_refused_with_its_largest_files():
    sent("main.py", "video.mp4")
    os.truncate("project/video.mp4", 200 << 20)
    with pytest.raises(SetupError, match=r"(?s)at most 100 MB.*200\.0 MB  video\.mp4.*flameignore"):
        sent()


def test_too_many_files_are_refused(monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_FILES", 5)
    with pytest.raises(SetupError, match="over 5 files"):
        sent(*"abcdef")


def test_the_project_is_the_nearest_marked_folder_or_the_scripts_own(tmp_path):
    write_files(".", {"marked/requirements.txt": ""})
    assert project_of(tmp_path / "marked/src/main.py").root == tmp_path / "marked"
    assert project_of(tmp_path / "plain/main.py").root == tmp_path / "plain"


def test_a_home_folder_is_never_copied_and_its_modules_still_import(tmp_path, monkeypatch):
    write_files(".", {".git/HEAD": "", "film.mp4": "", "at_home.py": "ANSWER = 42"})
    os.truncate("film.mp4", 200 << 20)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert project_of(tmp_path / "main.py").root is None
    with Runner(workers=1) as runner:
        assert runner.service(lambda: __import__("at_home").ANSWER)().get() == 42


def test_what_tasks_write_spares_the_project_and_is_kept(caplog):
    write_files(".", {".flameignore": "hidden.py", "data.txt": "original", "hidden.py": ""})
    with Runner(workers=1) as runner:
        runner.service(lambda: Path("data.txt").write_text("changed"))().get()
        with pytest.raises(TaskError, match=r"hidden\.py was not sent"):
            runner.service(__import__)("hidden").get()
    assert Path("data.txt").read_text() == "original"
    assert Path(caplog.records[-1].args[-1], "data.txt").read_text() == "changed"
