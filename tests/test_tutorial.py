"""Follows docs/tutorial.md in an empty folder: its files, its Python and its commands."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).resolve().parents[1] / "docs" / "tutorial.md").read_text("utf-8")
pytestmark = pytest.mark.peers


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M)


@pytest.fixture
def python(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "opdefs").mkdir()
    for text in blocks("yaml"):
        (tmp_path / re.match(r"# (\S+)", text)[1]).write_text(text, "utf-8")
    return lambda *words: subprocess.check_output([sys.executable, *words], cwd=tmp_path, text=True)


def test_the_program_prints_what_the_page_shows(python):
    assert python("-c", "".join(blocks("python"))) == "".join(blocks("text"))


@pytest.mark.exhaustive
def test_the_commands_succeed(python):
    output = "".join(
        python("-m", *shlex.split(line)) for line in "".join(blocks("sh")).splitlines()
    )
    assert "Fastest peer / opgen" in output and "left out" not in output
    python("-c", "from generated import smooth, snake, unit_rows")
