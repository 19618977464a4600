"""Takes the submitter's environment into a PBS job, packed into one variable.

qsub's own `-V` garbles values that have line breaks or quotes, leaves out PATH, and at ALCF can keep a job
from starting. A file would put the user's tokens on a disk.
"""

import base64
import gzip
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from ensemble.batch.base import JobRefused
from ensemble.batch.environment import umask

VARIABLE = "ENSEMBLE_SUBMIT_ENVIRONMENT"
UNPACK = (
    "# The submitter's environment and umask.",
    f'[[ -z ${{{VARIABLE}-}} ]] || eval "$(base64 -d <<<"${{{VARIABLE}#*:}}" | gzip -d)"; unset {VARIABLE}',
)

# PBS sets the first of these for the job. The others describe a host or a shell, or bash will not assign them.
_STAY_BEHIND = re.compile(
    rf"TMPDIR|NCPUS|OMP_NUM_THREADS|ENVIRONMENT|\w+_VISIBLE_DEVICES|{VARIABLE}"
    r"|HOST|HOSTNAME|_|PWD|OLDPWD|SHLVL|SHELLOPTS|BASHOPTS|BASH_VERSINFO|E?UID|PPID"
)
_USERS_LIST = re.compile(r"(?:^|(?<=\s))-v\s*")
_MOST_BYTES = 130_700  # Linux starts no program that has a variable of 128 KiB.


def pack(environment: Mapping[str, str], directives: Sequence[str], mark: str = "") -> str:
    """Returns the value of `VARIABLE`. What the user's own `-v` sets is left to that.

    It begins with the job's mark, since PBS has no other text of a job that a user may set and a site leaves alone.
    """
    if earlier := environment.get(
        VARIABLE
    ):  # It is from the start of a job's script, and yet to be unpacked.
        return f"{mark}:{earlier.rpartition(':')[2]}"
    given = {
        name
        for directive in directives
        for listed in _USERS_LIST.split(directive)[1:]
        for name in re.findall(r"""(?:^|[,"'])\s*(\w+)=""", listed)
    }
    taken = {
        name: value
        for name, value in environment.items()
        if name.isidentifier() and name.isascii() and name not in given and not _STAY_BEHIND.fullmatch(name)
    }
    lines = [
        # The job's own PATH comes last: a node may keep PBS's commands where the login node does not.
        f"export {name}={shlex.quote(value)}{':$PATH' if name == 'PATH' else ''}"
        for name, value in taken.items()
    ]
    # The user's login shell starts the script, and its profile may have changed the umask that PBS set.
    script = os.fsencode("\n".join([*lines, f"umask {umask()}"]))
    packed = base64.b64encode(gzip.compress(script)).decode()
    if len(packed) > _MOST_BYTES:
        largest = sorted(taken, key=lambda name: -len(taken[name]))[:3]
        raise JobRefused(
            f"the environment is too large for a PBS job: {len(packed):,} bytes when packed, where {_MOST_BYTES:,} "
            f"fit. Unset its largest variables ({', '.join(largest)}), and set them in `setup` if tasks need them."
        )
    return f"{mark}:{packed}"


def has_mark(job: str, mark: str) -> bool:
    """Returns whether this reply of qstat is about the job with that mark. Its variables need not be valid JSON."""
    return bool(re.search(rf'"{VARIABLE}":\s*"{re.escape(mark)}:', job))


def beside_the_users_list(directive: str) -> str:
    """Returns the user's header line with `VARIABLE` added to its `-v`, since qsub heeds only the last."""
    return _USERS_LIST.sub(f"-v {VARIABLE},", directive, count=1)
