"""The examples, and the Python in the README and the docs, run and meet their own assertions."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(p.read_text("utf-8"))
]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(path, tmp_path, monkeypatch):
    assert "\nassert " in path.read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_page(path, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(path.read_text("utf-8"))), "utf-8")
    runpy.run_path(str(script))
