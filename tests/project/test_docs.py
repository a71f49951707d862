"""Each Python block of the manual is a whole program. A text block right after one is what it prints."""

import re

import pytest

from tests.harness import ROOT, run_python

BLOCK = re.compile(
    r"^(?P<indent> *)```python\n(?P<code>.*?)^(?P=indent)```\n"
    r"(?:\s*^(?P=indent)```text\n(?P<prints>.*?)^(?P=indent)```$)?",
    re.MULTILINE | re.DOTALL,
)


def examples():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text("utf-8") + "\n"
        for block in BLOCK.finditer(text):
            prints = block["prints"] and re.sub(f"(?m)^{block['indent']}", "", block["prints"])
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(block["code"], prints, id=f"{page.name}:{line}")


@pytest.mark.parametrize(("code", "prints"), list(examples()))
def test_example(code, prints):
    printed = run_python(code, env={"FUNCGRAPH_REDIS_URL": "memory://", "PYTHONUTF8": "1"})
    if prints is not None:
        assert printed == prints
