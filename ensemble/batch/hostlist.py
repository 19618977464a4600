"""Expands node lists as Slurm and Flux write them, such as `n[01-03,7],m1`."""

import re


def expand(text: str) -> list[str]:
    names = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        partial = [""]
        for literal, ranges in re.findall(r"([^\[]*)(?:\[([^\]]*)\])?", item):
            partial = [start + literal + number for start in partial for number in _numbers(ranges)]
        names += partial
    return names


def _numbers(ranges: str) -> list[str]:
    if not ranges:
        return [""]
    ends = [(item.partition("-")[0], item.rpartition("-")[2]) for item in ranges.split(",")]
    return [str(n).zfill(len(first)) for first, last in ends for n in range(int(first), int(last) + 1)]
