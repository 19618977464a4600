"""Reads the manual's Markdown."""

import re
import textwrap
from typing import NamedTuple

from tests.support.product import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
_FENCED = re.compile(r"^ *(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\1 *$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    line: int
    language: str
    text: str

    @property
    def file(self):
        """The name in its first line, if it has one."""
        found = re.match(r"# (\S+\.(?:yaml|py))\n", self.text)
        return found and found[1]


def blocks(page, heading=None):
    """The page's blocks, or those of the section with that heading of the second level."""
    text = PAGES[page].read_text()
    start = text.index(f"\n{heading}\n") if heading else 0
    end = f"{text}\n## ".index("\n## ", start + 1) if heading else len(text)
    return [
        Block(text.count("\n", 0, found.start()) + 1, found[2].strip(), textwrap.dedent(found[3]))
        for found in _FENCED.finditer(text, start, end)
    ]


def prose(page, heading=None):
    """The page without its blocks, or the section with that heading and those below it."""
    text = _FENCED.sub("", PAGES[page].read_text())
    if heading is None:
        return text
    level = len(heading.split()[0])
    return re.split(rf"\n#{{1,{level}}} ", text.split(f"\n{heading}\n")[1])[0]


def missing(names, text):
    """The names that are not the start of some `code` in the text."""
    known = set(re.findall(r"^[\w-]+", "\n".join(re.findall(r"`([^`\n]+)`", text)), re.MULTILINE))
    assert names
    return sorted(set(names) - known)


def assert_sample(page, begins, output, examples=()):
    """Asserts that `output` has the page's `text` block that `begins` so.

    Numbers and white space may differ, other text may stand at a blank line, and `...` and each of `examples`
    for any words.
    """
    (sample,) = (b.text for b in blocks(page) if b.language == "text" and b.text.startswith(begins))
    for example in ("...", *examples):
        sample = sample.replace(example, "\0")
    for paragraph in sample.split("\n\n"):
        pattern = re.sub(r"\d+", r"\\d+", re.escape(" ".join(paragraph.split()))).replace("\0", ".*?")
        assert re.search(pattern, " ".join(output.split())), f"{page} shows\n{paragraph}\nbut it is\n{output}"
