"""Names the program that a command runs, so that commands which differ only in their arguments count as alike."""

import re
from functools import lru_cache

_NUMBER = re.compile(r"\d+")
_SCRIPTS = (".py", ".sh", ".R", ".jl", ".pl")


@lru_cache(maxsize=4096)
def without_numbers(name: str) -> str:
    return _NUMBER.sub("*", name)


@lru_cache(maxsize=4096)
def program_in(command: str) -> str:
    """Returns the first word, with the second where that is a script, as in `python fit.py`."""
    first, second, *_ = *command.split(None, 2), "", ""
    return without_numbers(f"{first} {second}" if second.endswith(_SCRIPTS) else first)
