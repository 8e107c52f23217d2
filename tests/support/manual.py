"""The manual's pages and their code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())


def blocks(page, heading=None):
    """The language and text of each block: in the page, or from `heading` to the next heading."""
    found, current = [], None
    parts = _BLOCK.split((ROOT / page).read_text())
    for before, language, code in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        current = [current, *re.findall(r"^#+ (.+)", before, re.MULTILINE)][-1]
        if heading in (None, current):
            found.append((language, code))
    assert found or heading is None, f"{page} has no code under {heading!r}"
    return found
