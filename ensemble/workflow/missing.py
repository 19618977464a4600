"""Says that a file of the user's is missing."""

import os
from pathlib import Path

from resource_configs.errors import suggest


def no_such_file(name: str | Path) -> str:
    """Returns the end of a message, with the nearest name if there is one."""
    path = Path(name)
    try:
        near = suggest(path.name, sorted(os.listdir(path.parent))[:2000])
    except OSError:
        near = ""
    hint = near if near.startswith("Did you mean") else "Check the path."
    if any(character in path.name for character in "*?"):
        hint = "This list has no wildcards; name the directory, or each file."
    return f"there is no {path}. {hint}"
