"""Notes how each submission was made. Of the environment it takes only the loaded modules."""

import contextlib
import os
import subprocess
import sys
import time
import tokenize
from collections.abc import Collection
from pathlib import Path

from ensemble import __version__, paths
from ensemble.client.credentials import Censor
from ensemble.client.job.request import RunRequest, Source
from ensemble.journal.records import ProvenanceNoted, Record
from ensemble.model.provenance import Commit, Provenance

GIT_SECONDS = 1.0
"""How long git gets for each of two questions. To find changes it looks at every file, perhaps on Lustre."""
_COMMIT_LINE = "# branch.oid "


def records(request: RunRequest) -> list[Record]:
    """Returns the records that say how this process has made the request."""
    return [ProvenanceNoted(time.time(), of(request.source, request.origin))]


def of(source: Source, origin: Path) -> Provenance:
    """Returns the provenance of this process's work. Without a file, `origin` stands for the workflow's folder."""
    censor = Censor(source.secrets)
    command = ["ensemble", *sys.argv[1:]] if source.is_command else sys.orig_argv
    return Provenance(
        command=tuple(censor.words(command)),
        directory=_storable(paths.current_directory()),
        version=__version__,
        modules=tuple(filter(None, _storable(os.environ.get("LOADEDMODULES", "")).split(":"))),
        git=commit_of(source.file.parent if source.file else origin),
        file=_storable(source.file) if source.file else None,
        text=source.text and censor.text(source.text),
    )


def this_script(secrets: Collection[str] = ()) -> Source:
    """Returns the script that is running. A notebook or `python -c` has no file."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    if name and os.path.isfile(name):
        with contextlib.suppress(OSError, SyntaxError, UnicodeError), tokenize.open(name) as stream:
            return Source(paths.as_typed(name), stream.read(), is_command=False, secrets=secrets)
    return Source(is_command=False, secrets=secrets)


def commit_of(folder: Path) -> Commit | None:
    """Returns the state of the folder's git repository, or None if it has none or git does not tell."""
    real = Path(os.path.realpath(folder))
    if "GIT_DIR" not in os.environ and not any(os.path.lexists(p / ".git") for p in (real, *real.parents)):
        return None  # Starting git takes longer than these looks.
    try:
        lines = _git(
            folder, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no"
        )
    except subprocess.TimeoutExpired:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for commit in _git(folder, "rev-parse", "--verify", "HEAD"):
                return Commit(commit, dirty=None)
        return None
    for line in lines:
        if line.startswith(_COMMIT_LINE) and (commit := line.removeprefix(_COMMIT_LINE)) != "(initial)":
            return Commit(commit, dirty=not all(each.startswith("#") for each in lines))
    return None


def _git(folder: Path, *arguments: str) -> list[str]:
    """Returns the lines that git prints, or none if it fails. It takes no lock, and starts no daemon."""
    try:
        done = subprocess.run(
            ["git", "-C", folder, "--no-optional-locks", "-c", "core.fsmonitor=", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return []
    return done.stdout.decode(errors="replace").splitlines()


def _storable(text: object) -> str:
    return str(text).encode(errors="backslashreplace").decode()
