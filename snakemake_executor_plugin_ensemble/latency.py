"""Gets a host to see the files that another has just written. It may remember for a while that a name was not there."""

import os
import time
from collections.abc import Collection
from pathlib import Path
from shlex import join

from ensemble.worker.files import refresh

_CACHE_SECONDS = 60
"""The longest that NFS keeps a directory's names, with its default settings."""
_AWAIT = """for file in {files}; do
    until [[ -e $file ]]; do
        folder=./$file; [[ $file != /* ]] || folder=$file
        while [[ $folder == */* ]]; do folder=${{folder%/*}}; ls -f "$folder/" &>/dev/null; done
        [[ ! -e $file ]] || break
        ((SECONDS <= {seconds})) || {{ echo "$(uname -n) does not see $file, after {seconds} s" >&2; exit 1; }}
        sleep 0.2
    done
done"""


def await_on_the_node(files: Collection[str], latency_wait: float) -> list[str]:
    """Returns shell text that waits for files which are known to exist."""
    return [_AWAIT.format(files=join(files), seconds=int(max(latency_wait, _CACHE_SECONDS)))] if files else []


def await_here(files: Collection[str | Path]) -> None:
    """Waits for those files that their directories list. Snakemake would give up after its `--latency-wait`."""
    refresh({os.path.dirname(file) or "." for file in files})
    deadline = time.monotonic() + _CACHE_SECONDS
    for file in files:
        while _is_on_its_way(Path(file)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _is_on_its_way(file: Path) -> bool:
    """Returns whether the first part of the path that cannot be looked up is in its directory all the same."""
    if os.path.lexists(file):
        return False
    missing = next((part for part in reversed(file.parents) if not os.path.lexists(part)), file)
    try:
        return missing.name in os.listdir(missing.parent)
    except OSError:
        return False
