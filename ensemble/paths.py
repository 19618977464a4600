"""Makes paths absolute as the user has typed them, without resolving links.

A project's folder may be a link on the login node and a plain mount on the compute nodes. Then the path that
the kernel reports for the current directory is of no use there.
"""

import contextlib
import os
from pathlib import Path

_MOST_LINKS = 40


def current_directory() -> Path:
    """Returns the current directory by the path that the user's shell has taken to it."""
    typed = os.environ.get("PWD", "")
    with contextlib.suppress(OSError):
        if os.path.isabs(typed) and os.path.samefile(typed, "."):
            return _out_of_home(Path(typed))
    return Path.cwd()


def absolute(path: str | os.PathLike[str]) -> Path:
    """Returns `path` from the root, with its links left in it."""
    return Path(path) if os.path.isabs(path) else current_directory() / path


def normal(path: str | os.PathLike[str]) -> str:
    """Returns `path` from the root and without `.` and `..`, so that it is the same from any directory.

    Its links stay, unless a `..` leads out of one.
    """
    whole = os.fspath(path if os.path.isabs(path) else absolute(path))
    short = os.path.normpath(whole)
    if ".." in whole and os.path.realpath(short) != (real := os.path.realpath(whole)):
        return real
    return short


def as_typed(path: str | os.PathLike[str]) -> Path:
    """Returns a path whose links something has resolved, by the user's way to it if it is below this directory."""
    found = absolute(path)
    with contextlib.suppress(ValueError, OSError):
        return current_directory() / found.relative_to(Path.cwd())
    return found


def real_place(path: Path) -> Path:
    """Returns where a file that is written as `path` ends up: links are resolved, except in the last name."""
    return Path(os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name)))


def _out_of_home(path: Path) -> Path:
    """Follows the links in the home directory, such as `~/scratch`, since compute nodes often lack that."""
    home = Path(os.path.expanduser("~"))
    for _ in range(_MOST_LINKS):
        inside = (each for each in (*reversed(path.parents), path) if home in each.parents)
        if (link := next(filter(Path.is_symlink, inside), None)) is None:
            break
        path = Path(os.path.normpath(link.parent / link.readlink())) / path.relative_to(link)
    return path if os.path.exists(path) else Path.cwd()
