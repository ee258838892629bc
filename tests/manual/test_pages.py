"""The code of each page runs, in order, in an empty folder. Long budgets are cut short."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_TEXTS = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("examples/*/README.md")]
RELEASE = "60fb852"
RELEASED_PAGES = """agents algorithms connectors deploying envs episodes experiments faster
fewer-steps format networks own-algorithm pixels runner runs tutorial watching"""
NEEDS_A_CLUSTER = re.compile(r"\bray\b|--backend flame")


def program(page):
    """Its Python blocks, and each `flame` command of its shell blocks as a call.

    A block that has a file's name after its language is saved under that name.
    """
    parts, pattern = [], r"^```(\w*) ?([\w.]*)\n(.*?)^```"
    for language, name, block in re.findall(pattern, page.read_text(), re.M | re.S):
        if name:
            parts.append(f"import pathlib\npathlib.Path({name!r}).write_text({block!r})\n")
        elif language == "python":
            parts.append(block)
        for line in block.splitlines() if language in ("sh", "bash") else ():
            if line.startswith("flame ") and not NEEDS_A_CLUSTER.search(line):
                short = re.sub(r"--steps \d{3}k", "--steps 2k", line).replace(" 1M", " 20k")
                call = f"shlex.split({f'{sys.executable} -m flame_rl{short[5:]}'!r}, comments=True)"
                parts.append(f"import shlex, subprocess\nsubprocess.run({call}, check=True)\n")
    return "\n".join(parts)


def run_code(page):
    Path("page.py").write_text(program(page))
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", list(filter(program, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page):
    if page.name == "README.md":  # Its reader is in a clone.
        shutil.copytree(ROOT / "examples/quadruped", "examples/quadruped")
    run_code(page)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README", *(f"docs/{x}" for x in RELEASED_PAGES.split())])
def test_the_code_of_the_last_release_runs(name):
    shown = ["git", "-C", ROOT, "show", f"{RELEASE}:{name}.md"]
    Path("page.md").write_bytes(subprocess.run(shown, capture_output=True, check=True).stdout)
    shutil.copytree(ROOT / "examples", "examples")
    assert program(Path("page.md"))
    run_code(Path("page.md"))


@pytest.mark.parametrize("page", [*PAGES, *OTHER_TEXTS], ids=str)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
