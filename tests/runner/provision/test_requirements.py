"""Which files state requirements, and when the driver's interpreter meets them."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from flame_runner.provision import environments, indexes, job
from flame_runner.provision.job import Job
from flame_runner.provision.launch import Launch
from flame_runner.provision.project import Project
from flame_sdk import SetupError
from wheelhouse import build_wheel, write_files, write_source_package

pytestmark = pytest.mark.slow

PROJECT = '[project]\nname = "app"\nversion = "0"\n'


def job_of(files, *dependencies):
    root = write_files(".", files)
    script = root / "main.py" if (root / "main.py").exists() else None
    return Job.of(Project(root, script), dependencies, isolated=False)


def installed(files, *dependencies):
    """The packages of the project's environment, less those that every environment has."""
    launch = Launch(job_of(files, *dependencies), copy_project=False)
    launch.close()
    listing = Path(launch.site.prefix, "flame-resolved.txt").read_text().split()
    return [line for line in listing if not line.startswith(("cloudpickle", "numpy"))]


@pytest.fixture(autouse=True)
def index(wheels):
    for name in "abcdef":
        build_wheel(wheels, name)
    build_wheel(wheels, "a", "2")


def test_every_source_applies():
    files = {
        "pyproject.toml": PROJECT + 'dependencies = ["a<2", "b"]',
        "requirements.txt": "b\nc  # why\n-r more/extra.txt\n".encode("utf-16"),
        "more/extra.txt": "d==1 \\\n  --hash=sha256:00\n",
        "main.py": '# /// script\r\n# dependencies = [\r\n#   "e",\r\n# ]\r\n# ///\r\n',
    }
    assert installed(files, "f") == [f"{name}==1" for name in "abcdef"]


@pytest.mark.parametrize(
    "line",
    [
        "-e ./my lib",
        "lib @ ./lib ; os_name == 'posix'",
        '"./my lib"  # quoted',
        "~/lib",
        "${HOME}/lib",
        "my wheels/lib-1-py3-none-any.whl",
        "--find-links=wheels\nlib",
    ],
)
def test_each_way_to_write_a_path_works(line, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("lib", "my lib"):
        write_source_package(folder, "lib", "1")
        build_wheel(folder.replace("lib", "wheels"), "lib")
    assert installed({"requirements.txt": line}) == ["lib==1"]


@pytest.mark.parametrize("line", ["-e .", ".[dev]", "--editable ./  # this project"])
def test_the_project_itself_is_never_built(line):
    assert installed({"requirements.txt": f"{line}\nb", "setup.py": "1 / 0"}) == ["b==1"]


def test_a_pyproject_without_a_name_has_its_sources_followed(monkeypatch):
    write_source_package("my lib", "lib", "1")
    monkeypatch.chdir(write_files("app", {"model.py": ""}))
    text = '[project]\ndependencies = ["Lib", "b"]\n[tool.uv.sources]\nlib = { path = "../my lib" }'
    assert installed({"pyproject.toml": text}) == ["b==1", "lib==1"]


def test_an_edit_to_a_file_or_variable_that_uv_reads_takes_effect(monkeypatch):
    files = {"requirements.txt": "a\n-r more/base.txt", "more/b.txt": "b", "more/c.txt": "c"}
    files["more/base.txt"] = "-c pins.txt\n-r ${OTHER}.txt"
    monkeypatch.setenv("OTHER", "b")
    assert installed(files | {"more/pins.txt": "a<2"}) == ["a==1", "b==1"]
    assert installed({"more/pins.txt": "a>1"}) == ["a==2", "b==1"]
    monkeypatch.setenv("OTHER", "c")
    assert installed({}) == ["a==2", "c==1"]
    constrained = '[tool.uv]\noverride-dependencies = ["a==1"]'
    monkeypatch.delenv("UV_CONFIG_FILE")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert installed({"more/pins.txt": "", "pyproject.toml": constrained}) == ["a==1", "c==1"]


def test_dynamic_dependencies_come_from_the_build_back_end(monkeypatch):
    backend = (
        "import pathlib\n"
        "def prepare_metadata_for_build_wheel(folder, config_settings=None):\n"
        "    (info := pathlib.Path(folder, 'app-0.dist-info')).mkdir()\n"
        "    about = 'Metadata-Version: 2.1\\nName: app\\nVersion: 0\\nRequires-Dist: '\n"
        "    (info / 'METADATA').write_text(about + open('needs.in').read())\n"
        "    return info.name\n"
    )
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    text = f'{PROJECT}dynamic = ["dependencies"]\n{system}[tool.backend]\nfile = "needs.in"'
    assert installed({"pyproject.toml": text, "backend.py": backend, "needs.in": "b"}) == ["b==1"]
    assert installed({"needs.in": "c"}) == ["c==1"]
    monkeypatch.setenv("FLAME_UV", "false")
    assert installed({"model.py": "edited"}) == ["c==1"]


def test_edits_that_concern_no_requirement_need_no_uv(monkeypatch):
    files = {"pyproject.toml": PROJECT + 'dependencies = ["b"]\n', "requirements.txt": "c\n"}
    assert installed(files) == ["b==1", "c==1"]
    assert environments.is_met(job_of({"pyproject.toml": PROJECT, "requirements.txt": "pytest"}))
    monkeypatch.setenv("FLAME_UV", "false")
    monkeypatch.setenv("UV_RUN_RECURSION_DEPTH", "1")
    assert environments.is_met(job_of({}))
    files["pyproject.toml"] += 'description = "new"\n[tool.ruff]\nline-length = 80'
    assert installed(files | {"requirements.txt": "# A comment\nc\n\n"}) == ["b==1", "c==1"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("pyproject.toml", "[project", "pyproject.toml is not valid"),
        ("pyproject.toml", "a = " + "[" * 2000 + "]" * 2000, "pyproject.toml is not valid"),
        ("pyproject.toml", '[project]\ndependencies = "a"', "must be a list"),
        ("pyproject.toml", "project = 1", "project must be a table"),
        ("requirements.txt", "-r absent.txt", "absent.txt"),
        ("requirements.txt", "a = 1", "requirements.txt"),
        ("main.py", "# /// script\n# dependencies = [\n# ///\n", "main.py is not valid"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(name, text, words):
    with pytest.raises(SetupError, match=words):
        installed({name: text})


@pytest.mark.parametrize("file", ["requirements.txt", "pyproject.toml"])
@pytest.mark.parametrize(
    ("line", "met"),
    [
        ("NumPy>=1", True),
        ("numpy<1", False),
        ("b", False),
        ("b; python_version < '3'", True),
        ("gymnasium[mujoco]", True),
        ("gymnasium[box2d]", False),
        ("numpy @ file:///elsewhere", False),
        ("flame-rl[plot] @ git+https://127.0.0.1:1/flame-rl", True),
    ],
)
def test_this_interpreter_is_checked_against_a_requirement(file, line, met):
    text = f'{PROJECT}dependencies = ["pytest", "{line}"]' if file.endswith("toml") else line
    assert environments.is_met(job_of({file: text})) is met


def test_a_package_anywhere_on_the_import_path_counts_whatever_it_lacks(monkeypatch):
    write_source_package("lib", "lib", "1")
    about = "Metadata-Version: 2.1\nName: {}\nVersion: 2\nRequires-Dist: absent\n"
    origin = f'{{"url": "{Path("lib").absolute().as_uri()}", "dir_info": {{"editable": true}}}}'
    records = {f"{name}-2.dist-info/METADATA": about.format(name) for name in ("shared", "lib")}
    records["lib-2.dist-info/direct_url.json"] = origin
    monkeypatch.syspath_prepend(write_files("modules", records))
    assert environments.is_met(job_of({"requirements.txt": "shared>1\n./lib"}))


def test_flame_rl_never_comes_from_an_index_whoever_requires_it(wheels):
    build_wheel(wheels, "flame_rl", "9")
    build_wheel(wheels, "plugin", requires=["flame-rl", "b"])
    assert installed({}, "plugin") == ["b==1", "plugin==1"]
    made = Job.of(Project(None, None), ["Flame_RL[plot]>=0.1", "scipy"], isolated=False)
    assert (made.requirements.lines, made.uses_rl) == (["scipy", "matplotlib"], True)


def test_the_needs_of_our_own_code_agree_with_pyproject():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    declared = {Requirement(line).name for line in project["dependencies"]}
    assert {*job.RUNNER_NEEDS, *job.TRAINER_NEEDS} == declared
    assert {*job.EXECUTOR_NEEDS, *job.COLLECTOR_NEEDS} <= declared - {"torch"}


@pytest.mark.parametrize("key", ["index-url", "index_url", "--Index_URL"])
def test_pips_settings_are_read_as_pip_reads_them_unless_uv_has_its_own(key, monkeypatch):
    config = f"[global]\n{key} = file:///a\nfind_links =\n /b\n /c\n"
    monkeypatch.setenv("PIP_CONFIG_FILE", str(write_files(".", {"pip.conf": config}) / "pip.conf"))
    assert indexes.pip_settings()["find-links"] == [os.environ["PIP_FIND_LINKS"]]
    monkeypatch.delenv("PIP_FIND_LINKS")
    expected = {"index-url": ["file:///a"], "find-links": ["/b", "/c"]}
    assert indexes.pip_settings().items() >= expected.items()
    pip = [os.path.realpath(sys.executable), "-m", "pip", "config", "list"]
    if listing := subprocess.run(pip, capture_output=True, text=True).stdout:
        assert "global.index-url='file:///a'" in listing
    monkeypatch.setenv("UV_DEFAULT_INDEX", "file:///d")
    monkeypatch.setenv("UV_FIND_LINKS", "/e")
    assert not indexes.pip_settings().keys() & expected.keys()
