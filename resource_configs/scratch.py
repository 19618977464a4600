"""Finds where a machine keeps the data of jobs."""

import re
from collections.abc import Mapping

from resource_configs.schema import Machine

_BLANK = re.compile(r"\$(\w+)|\$\{(\w+)\}|\{(\w+)\}|^~(?=/|$)")


def expand_scratch(machine: Machine, variables: Mapping[str, str], project: str | None = None) -> str | None:
    """Returns the machine's scratch directory, with its variables and placeholders filled in.

    It is None if the machine names no scratch, or a part of it is not set. The path need not exist.
    """
    placeholders = {
        "project": project,
        "project_lower": project and project.lower(),
        "user": variables.get("USER") or variables.get("LOGNAME"),
    }

    def value(blank: re.Match[str]) -> str:
        found = placeholders[blank[3]] if blank[3] else variables.get(blank[1] or blank[2] or "HOME")
        if not found:
            raise KeyError(blank[0])
        return found

    try:
        return _BLANK.sub(value, machine.scratch) if machine.scratch else None
    except KeyError:
        return None
