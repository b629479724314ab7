"""The docs' Python runs, and their commands parse."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from sdoh_ray.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def test_the_python_of_the_scoring_page_runs(tmp_path):
    script = "\n".join(blocks(ROOT / "docs" / "scoring.md", "python"))
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "transportation resource True" in done.stdout
    assert "'category': 'housing'" in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("sdoh "):
            _, name, *arguments = shlex.split(line, comments=True)
            assert get_command(app).commands[name].make_context(name, arguments).params
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link


def test_help_imports_nothing_heavy():
    script = "import sys, sdoh_ray.cli.main; print(*{'numpy', 'pyarrow', 'ray', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
