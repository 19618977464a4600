"""Writes the text of the batch script: the system's directives, the user's `setup` lines, and the pilot's command."""

import os
import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from ensemble import standby
from ensemble.batch.environment import setup_note
from ensemble.batch.registry import SYSTEMS
from ensemble.journal.jobs import job_directory
from ensemble.model.job import MIRROR_VARIABLES, JobRequest
from ensemble.session import snapshot
from ensemble.session.directory import JobFiles, Session
from launch_methods import interception

# A profile or `setup` may have set these. Exported, they would reach every script of a task.
_RESET = "set +aeuC; export -n SHELLOPTS BASHOPTS"
_ACTIVATES = re.compile(r"\b(conda|mamba|micromamba) +(?:de)?activate\b")
# Not by the trap alone, since `setup` may set one of its own.
_ENDING = """\
_ens_end() { echo "$1" >|"$_ens_exit"; exit "$1"; }
trap '_ens_end $?' EXIT"""
_MODULE = (
    "# This is no login shell, and only some systems hand on the submitter's `module` function.",
    'for _ens_init in "${MODULESHOME:-/dev/null}/init/bash" /etc/profile.d/{z00_lmod,lmod,modules}.sh; do',
    '    type module &>/dev/null || { [[ -r $_ens_init ]] && . "$_ens_init"; }',
    "done",
    "export -f module ml _module_raw 2>/dev/null",
)


def render(request: JobRequest, session: Session, job: int | str, origin: str) -> str:
    """Returns the script for the session's job of this number, or its successor of this name."""
    files = session.job_files(job_directory(job))
    system = SYSTEMS[request.system]
    pilot = snapshot.command(session.code, "pilot", str(session.directory), str(job))
    prefix = f"${{{standby.VARIABLE}-}} " if request.system == "local" else ""
    lines = [
        *system.header(replace(request, mark=files.mark), session.log),
        "",
        f"exec >>{_quote(str(session.log))} 2>&1",
        "# The client learns of the end from this file, long before the batch system would tell it.",
        f"_ens_exit={_quote(str(files.exit_file))}",
        _RESET,
        _ENDING,
        "",
        *system.preamble,
        *_MODULE,
    ]
    if request.setup:
        lines += ["", *_setup(request.setup, files, origin), setup_note(request.setup)]
    lines += [
        "",
        "# A profile may have set these again, and tasks must not see their passwords.",
        f"unset {' '.join(MIRROR_VARIABLES)}",
        f"cd -- {_quote(str(session.directory))} || _ens_end 1",
        "# The pilot gets these signals too, and needs this shell to wait while it closes the journal.",
        "trap : HUP INT TERM USR2 ALRM",
        prefix + " ".join(map(_quote, pilot)),
        "_ens_end $?",
    ]
    return "\n".join(lines) + "\n"


def _setup(texts: Sequence[str], files: JobFiles, origin: str) -> list[str]:
    """Returns the lines that run the user's `setup`. A file names the one under way, in case it never returns."""
    lines = [
        f'_ens_begin() {{ _ens_line=$1; printf %s "$1" >|{_quote(str(files.setup_file))}; }}',
        '_ens_setup() { echo "this setup line failed with status $1: $_ens_line"; _ens_begin ""; _ens_end 1; }',
        *([interception.LOAD_HOOK] if any(map(_ACTIVATES.search, texts)) else []),
        f"cd -- {_quote(origin)} 2>/dev/null",
    ]
    for text in texts:
        lines += (f"_ens_load_hook {program}" for program in dict.fromkeys(_ACTIVATES.findall(text)))
        lines.append(f'_ens_begin {_quote(text)}; eval "$_ens_line" || _ens_setup $?')
    return [*lines, '_ens_begin ""', _RESET]


def _quote(text: str) -> str:
    """Quotes text for bash, on one line: LSF and Flux look for directives in all of the script, inside quotes too."""
    if text.isprintable():
        return shlex.quote(text)
    escapes = {"\n": "\\n", "\t": "\\t", "'": "\\'", "\\": "\\\\"}
    pieces = (
        escapes.get(c) or (c if c.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)))
        for c in text
    )
    return "$'" + "".join(pieces) + "'"
