"""The docs' examples must work as written."""

import re
import shlex
import shutil

import pytest

from fmx.cli.main import cli as fmx_command
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())]


@pytest.fixture(autouse=True)
def sample_picture(tmp_path):
    (tmp_path / "artifacts").mkdir()
    shutil.copy(ROOT / "artifacts/sample.png", tmp_path / "artifacts")


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: str(len(code)))
def test_python_examples_run(code, capsys):
    exec(code, {})
    assert re.search("Ankle boot|top-1 agrees on 100%", capsys.readouterr().out)


@pytest.mark.parametrize(
    "line", [line for block in blocks("sh") for line in block.splitlines() if line.startswith("fmx ")]
)
def test_commands_parse(line):
    _, name, *arguments = shlex.split(line, comments=True)
    assert fmx_command.commands[name].make_context(name, arguments).args == []


def test_the_readmes_output_is_real(cli):
    command, expected = blocks("console")[0].splitlines()
    assert cli(*shlex.split(command)[2:]).out.partition("%")[0][:-3] == expected.partition("%")[0][:-3]


def test_links_lead_somewhere():
    links = [page.parent / target for page in PAGES for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
