"""Where a package comes from, with a private mysim 1 and a public mysim 9 on loopback."""

import base64
import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import uv

from flame_runner import node
from flame_runner.provision import building, bundle, cache, relocation
from flame_runner.provision.job import Job
from flame_runner.provision.launch import Launch
from flame_runner.provision.project import project_of
from flame_sdk import SetupError
from wheelhouse import build_wheel, write_files, write_source_package

pytestmark = pytest.mark.slow

PASSWORD = "hunter2secret"
APP = (
    '[project]\nname = "app"\nversion = "0"\nrequires-python = ">=3.11"\ndependencies = ["mysim"]\n'
)
PRIVATE = '[[tool.uv.index]]\nname = "private"\nurl = "URL/private"\n'
PUBLIC = '[[tool.uv.index]]\nname = "public"\nurl = "URL/public"\ndefault = true\n'
PINNED = f'[tool.uv.sources]\nmysim = {{ index = "private" }}\n{PRIVATE}explicit = true\n'
WORKSPACE = '[tool.uv.workspace]\nmembers = ["app", "libs/*"]\n'
MEMBER = "[tool.uv.sources]\nmysim = { workspace = true }\n"


def script(settings):
    block = f'requires-python = ">=3.11"\ndependencies = ["mysim"]\n{settings}'
    return "# /// script\n" + "".join(f"# {line}\n" for line in block.splitlines()) + "# ///\n"


PROJECTS = {
    "public": {"app/pyproject.toml": APP + PUBLIC},
    "private, first": {"app/pyproject.toml": APP + PRIVATE + PUBLIC},
    "private, pinned": {"app/pyproject.toml": APP + PINNED + PUBLIC},
    "private, in a uv.toml above": {
        "app/pyproject.toml": APP,
        "uv.toml": (PRIVATE + PUBLIC).replace("tool.uv.", ""),
    },
    "private, first in a script": {"app/main.py": script(PRIVATE + PUBLIC)},
    "private, pinned in a script": {"app/main.py": script(PINNED + PUBLIC)},
    "local, by a marker": {
        "app/pyproject.toml": f"{APP}{PUBLIC}[tool.uv.sources]\nmysim = ["
        '{ path = "../libs/sim", marker = "os_name == \'posix\'" }]'
    },
    "local, by an absolute path": {
        "app/pyproject.toml": APP + PUBLIC + '[tool.uv.sources]\nmysim = { path = "HERE/libs/sim" }'
    },
    "local, whatever the pip table says": {
        "app/pyproject.toml": f"{APP}{PUBLIC}[tool.uv.pip]\nno-sources = true\n"
        '[tool.uv.sources]\nmysim = { path = "../libs/sim" }'
    },
    "local, in a script": {
        "app/main.py": script(PUBLIC + '[tool.uv.sources]\nmysim = { path = "../libs/sim" }')
    },
    "local, a member": {"app/pyproject.toml": APP + MEMBER, "pyproject.toml": WORKSPACE + PUBLIC},
    "local, a member by the root's word": {
        "app/pyproject.toml": APP,
        "pyproject.toml": WORKSPACE + MEMBER + PUBLIC,
    },
}


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        expected = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if self.path.startswith("/locked") and self.headers["Authorization"] != expected:
            return self.send_error(401)
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(wheels, tmp_path_factory, monkeypatch):
    served = tmp_path_factory.mktemp("served")
    for index, version in (("public", "9"), ("private", "1"), ("locked", "1")):
        build_wheel(served / index / "mysim", "mysim", version, {"mysim.py": f"VERSION={index!r}"})
    handler = functools.partial(Handler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.folder = f"http://127.0.0.1:{server.server_port}", served
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.delenv("UV_CONFIG_FILE")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/public")
        yield server
        server.shutdown()


def job_of(files, server, folder="driver"):
    write_source_package(f"{folder}/libs/sim", "mysim", "local")
    here = str(Path(folder).absolute())
    texts = {k: x.replace("URL", server.url).replace("HERE", here) for k, x in files.items()}
    root = write_files(folder, {"app/main.py": "", "app/.flameignore": ""} | texts)
    return Job.of(project_of(root / "app/main.py"), (), isolated=False)


def origin_in(python):
    command = [python, "-c", "import mysim; print(mysim.VERSION)"]
    return subprocess.check_output(command, text=True).strip()


def origin(job):
    launch = Launch(job)
    launch.close()
    return origin_in(Path(launch.site.prefix, "bin/python"))


@pytest.mark.parametrize("name", PROJECTS)
def test_a_package_comes_from_where_uv_sync_takes_it(name, server, monkeypatch):
    assert origin(job_of(PROJECTS["public"], server, "other")) == "public"  # It is in the caches.
    job = job_of(PROJECTS[name], server)
    ours = origin(job)
    monkeypatch.setenv("VIRTUAL_ENV", str(Path("synced").absolute()))
    sync = [uv.find_uv_bin(), "sync", "--active", "--no-editable", "--python", sys.executable]
    subprocess.run(
        sync + ["--script", "main.py"] * ("script" in name), cwd="driver/app", check=True
    )
    assert ours == origin_in("synced/bin/python") == name.partition(",")[0]


@pytest.mark.parametrize("name", PROJECTS)
def test_a_node_without_the_drivers_files_takes_the_same_package(name, server):

    packed = bundle.pack(job_of(PROJECTS[name], server))
    shutil.rmtree("driver")
    folder, held = node.unpack(packed)
    python, lock = building.build(*relocation.inputs_of(packed, folder))
    with held, lock:
        assert origin_in(python) == name.partition(",")[0]


def test_an_edit_to_a_workspace_member_counts_only_if_it_is_required(server, monkeypatch):
    job = job_of(PROJECTS["local, a member"], server)
    write_source_package("driver/libs/unused", "unused", "1")
    assert origin(job) == "local"
    write_source_package("driver/libs/sim", "mysim", "edited")
    assert origin(Job.of(job.project, (), False)) == "edited"
    write_source_package("driver/libs/unused", "unused", "2")
    monkeypatch.setenv("FLAME_UV", "false")
    assert origin(Job.of(job.project, (), False)) == "edited"


def test_a_change_of_this_machines_settings_takes_effect(server, monkeypatch, tmp_path):
    job = job_of({"app/requirements.txt": "mysim"}, server)
    assert origin(job) == "public"
    with monkeypatch.context() as patch:
        patch.setenv("PIP_EXTRA_INDEX_URL", f"{server.url}/private")
        assert origin(job) == "private"
    with monkeypatch.context() as patch:
        patch.setenv("UV_INDEX", f"{server.url}/private")
        assert origin(job) == "private"
    write_files("config", {"uv/uv.toml": f'index-url = "{server.url}/private"'})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert origin(job) == "private"


@pytest.mark.parametrize(
    "files",
    [
        {"app/requirements.txt": "-i URL/private\nmysim"},
        {"app/requirements.txt": "-r URL/more.txt"},
        {"app/requirements.txt": "-r URL/default.txt"},
        {"app/pyproject.toml": APP + PRIVATE + "default = true"},
    ],
)
def test_the_projects_index_wins_over_pips_and_a_second_run_needs_neither(
    files, server, monkeypatch
):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{server.url}/public")
    (server.folder / "default.txt").write_text(f"--index-url {server.url}/private\nmysim")
    (server.folder / "more.txt").write_text(f"--extra-index-url {server.url}/private\nmysim")
    assert origin(job_of(files, server)) == "private"
    shutil.rmtree(server.folder)
    shutil.rmtree(os.environ["UV_CACHE_DIR"])
    assert origin(job_of(files, server)) == "private"


def test_a_private_index_that_is_down_is_an_error_though_the_public_package_is_cached(server):
    assert origin(job_of(PROJECTS["public"], server)) == "public"
    down = PRIVATE.replace("URL", "http://127.0.0.1:1")
    with pytest.raises(SetupError, match=r"127\.0\.0\.1:1/private"):
        origin(job_of({"app/pyproject.toml": APP + down + PUBLIC}, server))


@pytest.mark.parametrize(
    ("variable", "line"),
    [
        ("PIP_INDEX_URL", "mysim"),
        ("UV_INDEX", "mysim"),
        ("SOURCE", "--index-url ${SOURCE}\nmysim"),
        ("SOURCE", "mysim @ ${SOURCE}/mysim/mysim-1-py3-none-any.whl"),
        ("SOURCE", "mysim @ ${SOURCE}/mysim/mysim-1-py3-none-any.whl?token=${TOKEN}"),
    ],
)
def test_a_password_is_used_and_then_found_nowhere(variable, line, server, monkeypatch, caplog):
    def use(password):
        monkeypatch.setenv("TOKEN", password)
        monkeypatch.setenv(variable, server.url.replace("//", f"//me:{password}@") + "/locked")
        return origin(job_of({"app/requirements.txt": line}, server))

    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/empty")
    with pytest.raises(SetupError) as refusal:
        use(f"wrong{PASSWORD}")
    assert use(PASSWORD) == "locked"
    files = [path for path in cache.cache_folder().rglob("*") if path.is_file()]
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == []
    assert PASSWORD not in caplog.text + str(refusal.value)
    monkeypatch.setenv("FLAME_UV", "false")
    assert use("rotated") == "locked"


def test_a_password_with_a_slash_is_not_shown(server, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:ab/{PASSWORD}@127.0.0.1:1/simple")
    with pytest.raises(SetupError) as refusal:
        origin(job_of({"app/requirements.txt": "mysim"}, server))
    assert PASSWORD not in str(refusal.value)


@pytest.mark.parametrize(
    "files",
    [
        {"app/pyproject.toml": APP.replace('"app"', '"My App"')},
        {"app/pyproject.toml": APP.replace('"0"', '"0.1-mine"')},
        {
            "app/pyproject.toml": 'project = {name = "mysim", version = "0"}',
            "app/main.py": script(""),
        },
    ],
)
def test_the_projects_own_name_and_version_do_not_matter(files, server):
    assert origin(job_of(files, server)) == "public"
