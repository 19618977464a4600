"""Recognises what launchers say when they fail, and says what can be done about it."""

import re
from typing import NamedTuple

from ensemble.text import printable, shorten
from launch_methods.layout import Layout
from launch_methods.report import FAILURE_MARK, OWN_PREFIX
from resource_configs.own_options import IN_CALLS, concerned
from resource_configs.regexes import regex

_FEWER = "Run fewer launched tasks at once: set `max_concurrent` in the machine file"
_SLINGSHOT = "In the machine file set `network: slingshot`, or lower `launch.max_multi_node` if it has that"
_REMEDIES = {
    r"Step limit reached for this job": (
        "The job has started all the steps that Slurm allows (MaxStepCount); resume the session in a new one"
    ),
    r"Error configuring interconnect|Switch resources currently not available": (
        f"The network has no id left for another step, or refuses an option. {_SLINGSHOT}, "
        "or add --network=no_vni to `launcher_options` if the tasks need no MPI"
    ),
    r"No VNIs available": f"{_SLINGSHOT}, or add --no-vni to `launcher_options` if tasks stay on one node",
    r"Required ports are in use|[Aa]ll ports in range .* exhausted": _FEWER,
    r"CPU binding outside of job step allocation": "Remove the binding from `launcher_options`",
    r"Invalid MPI (plugin|type)|[Cc]annot create context for mpi": "Set `mpi` to one from `srun --mpi=list`",
    r"Unable to create step for job": "Check `launcher_options` against what the job was granted",
    r"Remote JSM server is not responding": "Do not set TMPDIR in the job, and start fewer jsruns at once",
    r"Failed to bind process to ERF|ERF error|ptssup_mkcltsock_afunix": (
        "This jsrun cannot follow the resource file; use launch_method jsrun_flags"
    ),
    r"Requested job constraints cannot be met|unsatisfiable": (
        "The nodes have less than the machine file says; compare them with `ensemble doctor`"
    ),
    r"not enough slots available": "Remove the host or mapping options from `launcher_options`",
    r"attempt to run as root": "Open MPI refuses root; use another account",
    r"(ORTE|PRTE) (was unable to reliably start|has lost communication with)[^.]*": (
        "Check that the nodes reach each other, or use launch_method srun"
    ),
    r"fork: (retry: )?Resource temporarily unavailable|pthread_create.* (failed|error)": (
        "The limit on processes is too low for this many at once; raise `ulimit -u`"
    ),
    r"Too many open files": "Raise `ulimit -n` in `setup`",
    r"unrecognized (option|argument)|[Uu]nknown option|invalid option": "Check `launcher_options`",
}
_OUT_OF_MEMORY = regex(
    r"Detected \d+ oom[-_]kill event|srun: error: \S+ tasks? \S+ Out Of Memory|"
    r"Exceeded (job|step) memory limit|exceeded memory limit \(\d+ > \d+\), being killed|"
    r"memory cgroup out of memory|[Cc]group mem\w* limit exceeded|TERM_MEMLIMIT"
)
_NODE_FAILURE = regex(
    r"^(?:srun: error: Node|\S+ job\.exception (?:\S+ )?type=\S+ severity=\d node) failure on (\S+)",
    re.MULTILINE,
)
_STEP_CANCELED = regex(r"\*\*\* STEP \S+ ON \S+ CANCELLED AT")
_RANK_FAILED = regex(rf"^{OWN_PREFIX}.* {FAILURE_MARK}|^srun: error: \S+ tasks? \d", re.MULTILINE)
# What differs from one launch to the next would keep equal failures from being shown as one.
_VARYING_PARTS = (
    (regex(r"\b(job|step|PID|pid|StepId|JobId)([ =])\d[\d.]*"), r"\1\2N"),
    (regex(r"\[[\w.@-]+:\d+\] ?|\[\[\d+,\d+\],\d+\] ?|\[\d{4}-[\dT:.-]+\] ?|^\d+\.\d+s: "), ""),
    (regex(r"(?<=job\.exception) \S+(?= type=)"), ""),
    (regex(r" AT \d{4}-[\dT:-]+"), ""),
)


def failed_nodes(stderr: str) -> set[str]:
    return set(_NODE_FAILURE.findall(stderr))


def says_step_canceled(stderr: str) -> bool:
    """Returns whether Slurm has canceled the step before any rank failed. It says so before it sends the signal."""
    canceled = _STEP_CANCELED.search(stderr)
    return canceled is not None and not _RANK_FAILED.search(stderr, 0, canceled.start())


def says_out_of_memory(stderr: str) -> bool:
    return _OUT_OF_MEMORY.search(stderr) is not None


def memory_victim(stderr: str) -> int | None:
    found = re.search(r"srun: error: \S+ tasks? (\d+)\S* Out Of Memory", stderr)
    return int(found[1]) if found else None


class Explanation(NamedTuple):
    """Holds what a launcher has said of its failure."""

    words: str = ""
    """Its most telling line with the remedy, to follow a sentence."""
    node: str | None = None
    """The one that this line names."""
    topic: str = ""
    """That line without its numbers and paths."""


def explain(stderr: str, layout: Layout, launcher: str) -> Explanation:
    lines = [line.strip() for line in stderr.splitlines() if re.search(r"\w", line)]
    lines = [line for line in lines if "lacks support for cpu binding" not in line]
    if not lines:
        return Explanation()
    known = (
        (line, f". {advice}") for sign, advice in _REMEDIES.items() for line in lines if re.search(sign, line)
    )
    alarming = re.compile(r"error|fatal|unable|not found|cannot|unrecognized|invalid", re.IGNORECASE)
    line, remedy = next(known, None) or (next(filter(alarming.search, lines), lines[-1]), "")
    own = IN_CALLS.get(launcher, ())
    if suspects := concerned(line, own, own):
        remedy += (
            f". This may concern {' or '.join(suspects)}, which Ensemble adds; `launch.replace_options` in a "
            "machine file changes or drops it"
        )
    for pattern, plain in _VARYING_PARTS:
        line = pattern.sub(plain, line)
    names = {node for run in layout.runs for node in run.nodes}
    words = re.split(r"([\w-]+(?:\.[\w-]+)*)", line)
    line = "".join("<node>" if word in names else word for word in words)
    text = quoted(line)
    named = next((word for word in words if word in names), None)
    return Explanation(
        f": {text.rstrip('.') if remedy else text}{remedy}", named, re.sub(r"/[^\s:]*|\d+", "", text)
    )


def quoted(text: str) -> str:
    return shorten(printable(text), 300)
