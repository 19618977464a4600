"""Stands in for `srun` and `mpirun` in an MPI rule, and starts the program in the places that the rule's task holds.

The rule runs this file as a program, so it imports only the standard library.
"""

import os
import re
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

NAMES = ("srun", "mpirun", "mpiexec", "orterun", "aprun", "ibrun")
CALL_VARIABLE = "_ENS_CALL"
"""Takes the shell text of one call to the ranks."""
DRIVER_VARIABLE = "_ENS_DRIVER"
"""Holds the process id and the path of the task's launch script."""

_COUNTS = {"n", "np", "ntasks"}
_DIRECTORIES = {"wd", "wdir", "D", "chdir"}
_QUESTIONS = {"V", "version", "h", "help"}
# These say where ranks go or what the job is, which has been settled; or they only add to the launcher's messages.
_SETTLED = re.compile(
    r"[NcGmJtpAwHfd]|nodes|[cg]pus-per-\w+|ntasks-per-\w+|gpus|gres|(cpu|gpu|mem)[-_]bind|mem(-per-\w+)?|distribution"
    r"|hint|threads-per-core|job-name|time|partition|account|nodelist|(bind-to|map-by|rank-by)|ppn|npernode|hosts?"
    r"|(host|machine)file|depth"
)
_SWITCHES = re.compile(
    r"[OuKQqvl]|exclusive|exact|overlap|overcommit|unbuffered|kill-on-bad-exit|quiet|verbose|label|tag-output"
    r"|oversubscribe|allow-run-as-root|use-hwthread-cpus|report-bindings|g?envall"
)
_OF_THE_PLACE = re.compile(
    r"_|(OLD)?PWD|SHLVL|_ENS_.*|ENSEMBLE_.*|RP_.*|NODE_LFS_PATH|SLURM_.*|MASTER_PORT|.*_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
)


@dataclass
class Call:
    """Describes one call of a launcher."""

    launcher: str
    ranks: str = ""
    plugin: str = ""
    """That of srun's `--mpi`."""
    directory: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    command: Sequence[str] = ()
    """Empty for a question such as `--version`."""


def parse(words: Sequence[str]) -> Call:
    """Returns what a launcher's command line asks for. Raises `ValueError` for what cannot be carried out."""
    call, rest = Call(words[0]), list(words[1:])
    while rest and rest[0].startswith("-") and (option := rest.pop(0)) != "--":
        name, equals, value = option.lstrip("-").partition("=")
        if attached := re.fullmatch(r"-(np|[nNcGK])(\d+)", option):
            name, equals, value = attached[1], "=", attached[2]
        if name in _QUESTIONS:
            return call
        if not _SWITCHES.fullmatch(name):
            rest[:0] = [value] if equals else []
            try:
                _take(call, name, rest)
            except IndexError:
                raise ValueError(f"{call.launcher}'s option {option} lacks its value.") from None
    if not rest:
        raise ValueError(f"{call.launcher} is given no program.")
    if ":" in rest:
        raise ValueError(
            f"{call.launcher} is given several programs, with `:` between them. Start one script that picks its "
            "program by $ENSEMBLE_RANK."
        )
    call.command = rest
    return call


def _take(call: Call, name: str, rest: list[str]) -> None:
    """Takes the values of one option from the start of `rest`."""
    if name in _COUNTS:
        call.ranks = rest.pop(0)
    elif name == "mpi":
        call.plugin = rest.pop(0)
    elif name in _DIRECTORIES:
        call.directory = rest.pop(0)
    elif name in ("x", "export"):
        entries = rest.pop(0).split(",") if name == "export" else [rest.pop(0)]
        call.variables.update(entry.partition("=")[::2] for entry in entries if "=" in entry)
    elif name in ("env", "genv", "mca", "gmca"):
        key, equals, value = rest.pop(0).partition("=")
        call.variables[f"OMPI_MCA_{key}" if "mca" in name else key] = value if equals else rest.pop(0)
    elif _SETTLED.fullmatch(name):
        rest.pop(0)
    else:
        raise ValueError(
            f"Ensemble calls the launcher itself, and cannot pass on {call.launcher}'s option `{name}`. Remove it, "
            "or give it as `launcher_options` in the file of --ensemble-config."
        )


def check_ranks(call: Call, ranks: int) -> None:
    """Raises `ValueError` if the call asks for another number of ranks than the rule has."""
    if call.ranks.isdecimal() and int(call.ranks) != ranks:
        raise ValueError(
            f"it calls {call.launcher} with -n {call.ranks}, but has places for {ranks} ranks, and each call starts "
            "all of them. Make its `tasks` agree, or move that call into a rule of its own."
        )


def text_for_the_ranks(call: Call, job: Mapping[str, str], rule: Mapping[str, str]) -> str:
    """Returns shell text that repeats what the rule has done to the job's environment, and runs the program."""
    wanted, lines = {**rule, **call.variables}, []
    for name in sorted(job.keys() | wanted.keys()):
        if name.isidentifier() and not _OF_THE_PLACE.fullmatch(name) and job.get(name) != wanted.get(name):
            lines.append(f"export {name}={shlex.quote(wanted[name])}" if name in wanted else f"unset {name}")
    directory = shlex.quote(os.path.join(os.getcwd(), call.directory))
    return "; ".join([*lines, f"cd -- {directory} && exec {shlex.join(call.command)}"])


def _environment_at_the_start(process: str) -> dict[str, str]:
    with open(f"/proc/{process}/environ", "rb") as file:
        return dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0") if entry)


def main(stand_in: str, *arguments: str) -> None:
    """Replaces this process with the task's launch script. `stand_in` is the path by which the rule has called it."""
    folder, name = os.path.split(stand_in)
    driver, _, script = os.environ[DRIVER_VARIABLE].partition(" ")
    job, rule = _environment_at_the_start(driver), _environment_at_the_start("self")
    rule["PATH"] = ":".join(each for each in rule.get("PATH", "").split(":") if each != folder)
    # So the mpirun of a module or a conda environment that the rule has entered is the one that starts its program.
    for_launcher = job | {key: rule[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in rule}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and its programs would too.
        signal.signal(number, signal.SIG_DFL)
    try:
        call = parse([name, *arguments])
        check_ranks(call, int(rule["ENSEMBLE_RANKS"]))
        if not call.command:
            os.execvpe(name, [name, *arguments], for_launcher)
        for_launcher[CALL_VARIABLE] = text_for_the_ranks(call, job, rule)
        os.execve("/bin/bash", ["/bin/bash", script], for_launcher)
    except (ValueError, OSError) as error:
        sys.exit(f"ensemble: this rule cannot start its ranks: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
