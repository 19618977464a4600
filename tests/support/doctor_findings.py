"""Runs `ensemble doctor`, and reads what it prints."""

import re
from pathlib import Path

from tests.support.product import ensemble


def doctor(*arguments, status=0, **options):
    """By subject: the verdict, then the text and the remedy, on one line.

    The lines of a machine file, if it prints any, are saved as they are in `mended.yaml`.
    """
    text = ensemble("doctor", *arguments, status=status, **options).stdout
    if lines := re.search(r"^extends:.*", text, re.MULTILINE | re.DOTALL):
        Path("mended.yaml").write_text(lines[0])
    blocks = re.findall(r"^(ok|warn|FAIL) +(.{18})(.*(?:\n {24}.*)*)", text, re.MULTILINE)
    return {subject.strip(): " ".join([verdict, *rest.split()]) for verdict, subject, rest in blocks}
