"""Builds the lines of a batch script's header that come from the machine file, without their prefix."""

import re
from collections.abc import Sequence

from resource_configs.errors import ConfigError
from resource_configs.own_options import header_lines
from resource_configs.schema import Machine

_USUAL_PROJECT_OPTION = {
    "slurm": "--account={project}",
    "lsf": "-P {project}",
    "pbs": "-A {project}",
    "flux": "--setattr=bank={project}",
}
_USUAL_GPU_OPTION = {
    "slurm": "--gres=gpu:{gpus}",
    "lsf": '-gpu "num={gpus}"',
    "flux": "--gpus-per-slot={gpus}",
}
"""For part of a node. PBS has the GPUs in its `select`."""
_ALLOC_FLAGS = re.compile(r"""-alloc_flags\s+(?:"([^"]*)"|'([^']*)'|(\S+))""")
# A later line beats the header's own, so these would make another job than the one that was checked.
_OWN_KEYS = {
    "slurm": {"nodes": r"--nodes\b|-N", "walltime": r"--time[= ]|-t"},
    "lsf": {"nodes": r"-nnodes\b", "walltime": r"-W[ \d]"},
    "pbs": {"walltime": r"(-l\s*|\S*,)walltime="},
    "flux": {"nodes": r"--nodes\b|-N", "walltime": r"--time-limit\b|-t"},
}


_MANY_JOBS = "would start several pilots for one session. Remove it: a sweep makes many tasks in one job"
_WAITS = "keeps the submission from returning. Remove it: a run waits for its job anyway"
_SIGNALS = (
    "would signal the pilot or the launchers, and not just your programs. Remove it, and give tasks a "
    "`checkpoint_signal`, which they get before the walltime"
)
_NO_SCRIPT = "keeps the batch script from running. Remove it"
_UNUSABLE = {
    "slurm": {
        r"--array\b|-a": _MANY_JOBS,
        r"--wait(\s|$)|-W": _WAITS,
        # The batch script's shell outlasts these four, and with `B:` nothing else gets them.
        r"--signal[= ](?!B:(SIG)?(INT|TERM|USR2|ALRM))": _SIGNALS,
        r"--test-only|--wrap\b": _NO_SCRIPT,
    },
    "lsf": {r"-J\s*\S*\[": _MANY_JOBS, r"-K\b": _WAITS, r"-wa\b": _SIGNALS, r"-I[a-zA-Z]*\b": _NO_SCRIPT},
    "pbs": {r"-J": _MANY_JOBS, r"-W\s*block=[Tt]": _WAITS, r"-I\b": _NO_SCRIPT},
    "flux": {r"--b?cc\b": _MANY_JOBS, r"--signal\b": _SIGNALS, r"--dry-run": _NO_SCRIPT},
}


def names_gpus(options: Sequence[str]) -> bool:
    """Returns whether these options of a Slurm job ask for GPUs."""
    return any(re.search(r"(?:^|\s)(--gres[= ]\S*\bgpu\b|--gpus\b|-G)", option) for option in options)


def project_directives(machine: Machine, project: str | None) -> tuple[str, ...]:
    """Returns the line that names the project. Refuses a missing project where the site requires one."""
    batch = machine.batch
    if not project and batch.project_required:
        raise ConfigError(
            f"{machine.name} charges every job to a project. Set project in the resource description."
        )
    if not project or batch.system == "local":
        return ()
    if not re.fullmatch(r"\w[\w.@:+/-]*", project):
        raise ConfigError(
            f"{project!r} cannot name a project. Give the name alone, without spaces or options."
        )
    return ((batch.project_option or _USUAL_PROJECT_OPTION[batch.system]).replace("{project}", project),)


def site_directives(
    machine: Machine,
    smt: int | None = None,
    shares_gpus: bool = False,
    more: Sequence[str] = (),
    gpus: int | None = None,
) -> tuple[str, ...]:
    """Returns the lines for the SMT level, the GPUs, what the site requires, and then the user's own and `more`.

    Where the machine file describes no node, Slurm's SMT level and GPUs are left to the caller. `gpus` is
    for a job on shared nodes, which asks for so many on each.
    """
    batch, node, level = machine.batch, machine.node, machine.smt_level(smt)
    is_slurm = batch.system == "slurm"
    lines = list(batch.smt_options.get(level or 0, ()))
    if is_slurm and not batch.smt_options and node and node.threads_per_core > 1:
        lines.append(f"--threads-per-core={level}")
    # Slurm refuses a second request for GPUs beside the user's.
    option = batch.gpu_option or (_USUAL_GPU_OPTION.get(batch.system) if is_slurm or gpus else "")
    if gpus is None:
        gpus = len(node.gpu_cores) if node else 0
    if gpus and option and not (is_slurm and names_gpus([*batch.extra_options, *more])):
        lines.append(option.replace("{gpus}", str(gpus)))
    if shares_gpus and machine.gpus.mps == "gpumps":
        lines.append("-alloc_flags gpumps")
    lines = header_lines(lines, tuple(batch.replace_options.items()))
    for line in (*batch.extra_options, *more):
        _check_option(line, batch.system, level)
    lines += [*batch.options, *batch.extra_options, *more]
    return _join_alloc_flags(lines, level) if batch.system == "lsf" else tuple(lines)


def _check_option(line: str, system: str, level: int | None) -> None:
    """Refuses a batch option of the user's that is malformed, contradicts the job, or would break the run."""
    # A batch system takes a line with a second `#SBATCH` for a comment, and says nothing.
    if line.strip() and not line.lstrip().startswith("-"):
        raise ConfigError(
            f"the batch option {line!r} does not start with `-`. Give the option alone, as in "
            "--reservation=NAME, without #SBATCH, #BSUB, #PBS or #flux:."
        )
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'", "", line)
    for key, pattern in _OWN_KEYS.get(system, {}).items():
        if re.search(rf"(?:^|\s)(?:{pattern})", unquoted):
            raise ConfigError(
                f"the batch option {line!r} would override the job's {key}. "
                f"Remove it, and set {key} in the resource description."
            )
    for pattern, why in _UNUSABLE.get(system, {}).items():
        if re.search(rf"(?:^|\s)(?:{pattern})", line if system == "lsf" else unquoted):
            raise ConfigError(f"the batch option {line!r} {why}.")
    found = re.search(r"--threads-per-core[= ]+(\d+)", unquoted)
    if found and level and int(found[1]) != level:
        raise _smt_conflict(found[0], int(found[1]), level)
    found = re.search(r"--hint[= ]+(no)?multithread", unquoted)
    if found and level and bool(found[1]) != (level == 1):
        raise _smt_conflict(found[0], 1 if found[1] else 2, level)


def _smt_conflict(option: str, its_level: int, level: int | None) -> ConfigError:
    return ConfigError(
        f"the batch option {option} contradicts the job's SMT level, {level}. "
        f"Remove it, and set smt to {its_level} in the resource description."
    )


def _join_alloc_flags(lines: Sequence[str], level: int | None) -> tuple[str, ...]:
    """Merges all `-alloc_flags` into one line.

    LSF heeds only one `-alloc_flags`, so a user's own would silently drop the SMT level.
    """
    flags = [
        flag for line in lines for found in _ALLOC_FLAGS.findall(line) for flag in "".join(found).split()
    ]
    for flag in flags:
        if (match := re.fullmatch("smt([0-9]+)", flag.lower())) and int(match[1]) != level:
            raise _smt_conflict(flag, int(match[1]), level)
    others = filter(None, (_ALLOC_FLAGS.sub("", line).strip() for line in lines))
    return (*([f'-alloc_flags "{" ".join(dict.fromkeys(flags))}"'] if flags else []), *others)
