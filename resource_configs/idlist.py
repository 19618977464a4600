"""Reads and writes lists of ids in the kernel's notation, such as `0-3,8`."""

import re
from collections.abc import Iterable

_LARGEST_ID = 1 << 20


def parse_ids(text: str) -> tuple[int, ...]:
    ids: set[int] = set()
    for item in filter(None, re.split(r"[,\s]", re.sub(r"\s*-\s*", "-", text))):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= _LARGEST_ID:
            raise ValueError(f"'{item}' is not an id or a rising range; write a list such as 0-3,8")
        ids.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(ids))


def format_ids(ids: Iterable[int]) -> str:
    """Returns the same text that the kernel shows as `Cpus_allowed_list`; the wrapper compares the two."""
    ranges: list[list[int]] = []
    for number in sorted(ids):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
