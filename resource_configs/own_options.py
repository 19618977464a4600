"""Lists the options that Ensemble adds to a job's header and to launcher calls, which a machine file can replace."""

import re
import shlex
from collections.abc import Iterable

Replacements = tuple[tuple[str, str | None], ...]
"""Pairs of an option's name and what takes its place. None drops the option, and `{value}` is its value."""

IN_HEADER = {
    "slurm": (
        "--job-name", "--nodes", "--time", "--exclusive", "--mem", "--no-requeue", "--no-kill", "--output",
        "--open-mode", "--comment", "--account", "--partition", "--qos", "--threads-per-core", "--hint",
        "--gres", "--gpus-per-node", "--sockets-per-node", "--cores-per-socket", "--nodelist",
        "--mem-per-cpu", "--ntasks-per-node", "--time-min",
    ),
    "lsf": ("-J", "-nnodes", "-n", "-R", "-x", "-W", "-rn", "-o", "-e", "-P", "-q", "-alloc_flags", "-Jd", "-gpu"),
    "pbs": (
        "-N", "-l select", "-l place", "-l walltime", "-r", "-W tolerate_node_failures", "-W umask", "-v", "-j",
        "-o", "-A", "-q", "-l min_walltime", "-l max_walltime",
    ),
    "flux": (
        "--job-name", "--nodes", "--exclusive", "--time-limit", "-o exit-timeout", "--broker-opts", "--output",
        "-o output.mode", "--setattr", "--queue", "-S", "--nslots", "--cores-per-slot", "--gpus-per-slot",
    ),
    "local": (),
}  # fmt: skip
"""By batch system."""

IN_CALLS = {
    "srun": (
        "--overlap", "--mem", "--cpu-bind", "--export", "--gres", "--network", "--kill-on-bad-exit", "--wait",
        "--no-kill", "--distribution", "--nodes", "--nodelist", "--ntasks", "--ntasks-per-node", "--job-name",
        "--mpi",
    ),
    "mpirun": ("--bind-to", "--mca rmaps", "--map-by", "--oversubscribe", "--hostfile", "-f", "-n"),
    "jsrun": ("--erf_input",),
    "jsrun_flags": ("-n", "-r", "-a", "-c", "-g", "-b", "-d"),
    "pals": ("-n", "--ppn", "--hostfile", "--cpu-bind", "--no-vni", "--no-abort-on-failure"),
    "flux": (
        "--job-name", "--nodes", "--ntasks", "--setattr", "--requires", "--taskmap", "--flags", "-o cpu-affinity",
        "-o gpu-affinity", "-o mpibind", "-o exit-timeout", "-o exit-on-error", "--noinput", "--rank",
        "--broker-opts", "-n", "-r", "-a", "-c", "-g", "-b", "--smpiargs", "--ppn", "--cpu-bind",
    ),
    "prun": ("--dvm-uri", "--host", "--map-by", "--bind-to", "-n"),
    "ibrun": ("-n", "-o"),
    "fork": (),
}  # fmt: skip
"""By launch method. In a Slurm job those of srun count too, since it starts the workers and daemons."""

# Sites word their refusals freely, so these are the topics that an option goes by besides its name.
_TOPICS = {
    "--mem": r"mem",
    "--mem-per-cpu": r"mem",
    "--gres": r"gres|gpu|generic resource",
    "--gpus-per-node": r"gres|gpu|generic resource",
    "--exclusive": r"exclusive|shared|whole node|full node",
    "--no-requeue": r"requeue",
    "--threads-per-core": r"thread|smt",
    "--hint": r"thread|smt",
    "--sockets-per-node": r"socket(?! timed)|node configuration",
    "--cores-per-socket": r"socket(?! timed)|node configuration",
    "--comment": r"comment",
    "--network": r"interconnect|vni",
    "--cpu-bind": r"cpu.bind",
    "-x": r"exclusive",
    "-l place": r"place|excl",
    "-W tolerate_node_failures": r"tolerate",
    "-W umask": r"umask",
    "-v": r"environment|variable",
    "-r": r"rerun",
}


def value_of(option: str, name: str) -> str | None:
    """Returns what follows `name` in `option`, or None if that is another option."""
    if option == name or option.startswith((f"{name}=", f"{name} ")):
        return option[len(name) + 1 :]
    return None


def header_lines(options: Iterable[str], replacements: Replacements) -> list[str]:
    """Returns header options as the machine file wants them."""
    lines = []
    for option in options:
        if (found := _replacement(option, replacements)) is None:
            lines.append(option)
        elif found[0]:
            lines.append(found[0].replace("{value}", found[1]))
    return lines


def call_words(options: Iterable[str | tuple[str, ...]], replacements: Replacements) -> list[str]:
    """Returns a launcher's arguments as the machine file wants them. An option of several words is a tuple."""
    words: list[str] = []
    for option in options:
        own = (option,) if isinstance(option, str) else option
        if (found := _replacement(" ".join(own), replacements)) is None:
            words += own
        else:
            words += (word.replace("{value}", found[1]) for word in shlex.split(found[0]))
    return words


def concerned(refusal: str, options: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Returns, by name, those of `options` that a site's refusal may be about."""
    given = {name: option for option in options for name in names if value_of(option, name) is not None}
    named = {
        name: option
        for name, option in given.items()
        if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", refusal)
    }
    return named or {
        name: option
        for name, option in given.items()
        if name in _TOPICS and re.search(_TOPICS[name], refusal, re.IGNORECASE)
    }


def lines_that_drop(section: str, names: Iterable[str]) -> str:
    """Returns the line of a machine file that drops these options from `batch` or from `launch`."""
    pairs = ", ".join(f'"{name}": null' for name in names)
    return f"{section}: {{replace_options: {{{pairs}}}}}"


def _replacement(option: str, replacements: Replacements) -> tuple[str, str] | None:
    """Returns the text that replaces `option`, and the option's value; or None if it stays."""
    for name, text in replacements:
        if (value := value_of(option, name)) is not None:
            return text or "", value
    return None
