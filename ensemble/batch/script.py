"""The batch script: the system's directives, the user's `setup` lines, and the pilot."""

from shlex import join, quote

from ensemble.batch.registry import SYSTEMS
from ensemble.session import snapshot
from ensemble.session.config import JobRequest
from ensemble.session.directory import Epoch, Session


def render(request: JobRequest, session: Session, epoch: Epoch, origin: str) -> str:
    lines = [
        *SYSTEMS[request.system].header(request, session.log),
        "",
        f"exec >>{quote(str(session.log))} 2>&1",
        "# The client learns of the end from this file, long before the batch system would tell it.",
        f"_ens_exit={quote(str(epoch.exit_file))}",
        """trap 'echo $? >|"$_ens_exit"' EXIT""",
    ]
    if request.setup:
        lines += [
            "",
            '_ens_setup() { echo "this setup line failed with status $1: $_ens_line"; exit 1; }',
            f"cd -- {quote(origin)} 2>/dev/null",
            *(f'_ens_line={quote(text)}; eval "$_ens_line" || _ens_setup $?' for text in request.setup),
        ]
    lines += [
        "",
        f"cd -- {quote(str(session.directory))} || exit",
        "# The pilot gets these signals too, and needs this shell to wait while it closes the journal.",
        "trap : INT TERM USR2 ALRM",
        join(snapshot.command(session.code, "pilot", str(session.directory), str(epoch.number))),
    ]
    return "\n".join(lines) + "\n"
