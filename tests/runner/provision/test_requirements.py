import os
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from flame_runner.provision import installed, job
from flame_runner.provision.indexes import index_variables
from flame_runner.provision.project import Project
from flame_runner.provision.requirements import gather
from flame_sdk import SetupError
from wheelhouse import write_files


def gathered(files, *dependencies):
    root = write_files(".", files)
    script = root / "main.py" if "main.py" in files else None
    return [
        line.replace(root.as_uri(), "ROOT") for line in gather(Project(root, script), dependencies)
    ]


def test_every_source_applies_and_each_line_counts_once():
    files = {
        "pyproject.toml": '[project]\ndependencies = ["a>=1", "b"]',
        "requirements.txt": "b\nc  # why\n-r more/extra.txt\n".encode("utf-16"),
        "more/extra.txt": "d==1 \\\n  --hash=sha256:00\n-r ../requirements.txt\n./lib\n",
        "main.py": '# /// script\r\n# dependencies = [\r\n#   "e",\r\n# ]\r\n# ///\r\n',
    }
    assert gathered(files, "f") == ["a>=1", "b", "c", "d==1", "ROOT/more/lib", "e", "f"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-e ./my lib[fast]", ["ROOT/my%20lib[fast]"]),
        ("lib @ ./lib ; os_name == 'posix'", ["lib @ ROOT/lib ; os_name == 'posix'"]),
        ("lib-1-py3-none-any.whl", ["ROOT/lib-1-py3-none-any.whl"]),
        ("--find-links=wheels", ["--find-links ROOT/wheels"]),
        ("a @ git+ssh://git@host/a.git@v1#egg=a", ["a @ git+ssh://git@host/a.git@v1#egg=a"]),
        ("-e .[dev]", []),
    ],
)
def test_paths_become_absolute_and_the_project_itself_is_dropped(line, expected):
    assert gathered({"requirements.txt": line}) == expected


def test_uv_sources_are_followed():
    pyproject = """
        [project]
        dependencies = ["My_Lib[x]>=1", "b; os_name == 'posix'"]
        [tool.uv.sources]
        my-lib = { path = "lib" }
        b = { git = "https://host/b", tag = "v1" }
    """
    local, remote = map(Requirement, gathered({"pyproject.toml": pyproject}))
    assert (local.url, local.extras) == ("ROOT/lib", {"x"})
    assert (remote.url, str(remote.marker)) == ("git+https://host/b@v1", 'os_name == "posix"')


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("pyproject.toml", "[project", "pyproject.toml is not valid"),
        ("pyproject.toml", '[project]\ndependencies = "a"', "must be a list"),
        ("pyproject.toml", "project = 1", "project must be a table"),
        ("requirements.txt", "-r absent.txt", "Cannot read .*absent.txt"),
        ("main.py", "# /// script\n# dependencies = [\n# ///\n", "main.py is not valid"),
    ],
)
def test_a_bad_file_is_named(name, text, words):
    with pytest.raises(SetupError, match=words):
        gathered({name: text})


@pytest.mark.parametrize(
    ("line", "met"),
    [
        ("NumPy>=1", True),
        ("numpy<1", False),
        ("absent-package", False),
        ("absent-package; python_version < '3'", True),
        ("gymnasium[mujoco]", True),
        ("gymnasium[box2d]", False),
        ("numpy @ file:///elsewhere", False),
    ],
)
def test_this_interpreter_is_checked_against_a_requirement(line, met):
    assert installed.satisfies([line]) is met


def test_a_requirement_on_this_project_is_never_passed_to_uv():
    made = job.Job.of(Project(None, None), ["Flame_RL[plot]>=0.1", "scipy"], isolated=False)
    assert (made.requirements, made.uses_rl) == (["scipy", "matplotlib"], True)


def test_the_needs_of_our_own_code_agree_with_pyproject():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    declared = {Requirement(line).name for line in project["dependencies"]}
    assert {*job.RUNNER_NEEDS, *job.TRAINER_NEEDS} == declared
    assert {*job.EXECUTOR_NEEDS, *job.COLLECTOR_NEEDS} <= declared - {"torch"}


def test_pips_settings_reach_uv_unless_uv_has_its_own(wheels, monkeypatch, tmp_path):
    config = "[global]\nindex-url = file:///a\nfind-links =\n /b\n /c\n"
    monkeypatch.setenv("PIP_CONFIG_FILE", str(write_files(".", {"pip.conf": config}) / "pip.conf"))
    assert index_variables()["UV_FIND_LINKS"] == os.environ["PIP_FIND_LINKS"]
    monkeypatch.delenv("PIP_FIND_LINKS")
    assert (
        index_variables().items() >= {"UV_INDEX_URL": "file:///a", "UV_FIND_LINKS": "/b,/c"}.items()
    )
    monkeypatch.setenv("UV_DEFAULT_INDEX", "file:///d")
    monkeypatch.setenv("UV_FIND_LINKS", "/e")
    assert not index_variables().keys() & {"UV_INDEX_URL", "UV_FIND_LINKS"}
