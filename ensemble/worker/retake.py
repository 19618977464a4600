"""Takes results again from stored output, as a client's child process. A pattern can then end only this process.

It reads a JSON object from standard input: `orders`, and the orders that have `killed` earlier such processes. It
prints one line of findings for each of the former.
"""

import contextlib
import json
import re
import sys
from functools import cache

from ensemble.worker import results

_PREFIX = re.compile(rb".+? \d+ out\| ")


def main() -> None:
    given = json.load(sys.stdin.buffer)
    slow = results.SlowPatterns()
    for order in given["killed"]:
        slow.note(order, None)
    for order in given["orders"]:
        if "log" in order:
            path, prefix, *_ = order["log"]
            order["log"] = path, prefix, *_spans(path).get(prefix.encode(), (0, 0))
        findings = results.take(order, slow.given_up(order))
        slow.note(order, findings["slow"])
        print(json.dumps(findings), flush=True)


@cache
def _spans(log: str) -> dict[bytes, tuple[int, int]]:
    """Returns between which offsets of a node's log the lines with each prefix are."""
    spans: dict[bytes, tuple[int, int]] = {}
    offset = 0
    with contextlib.suppress(OSError), open(log, "rb") as lines:
        for line in lines:
            if found := _PREFIX.match(line, 0, 256):
                spans[found[0]] = spans.get(found[0], (offset,))[0], offset + len(line)
            offset += len(line)
    return spans
