"""Says what to change when a site refuses a job or a launch: the option at stake, and the key that sets it."""

from collections.abc import Sequence

from ensemble.model.job import JobRequest
from resource_configs.own_options import IN_CALLS, IN_HEADER, concerned, lines_that_drop

AT_LIMIT = (
    "You have as many jobs as the site allows there. Wait until one has ended, or choose another `queue`."
)
_KEYS = "`project`, `queue`, `walltime` and the number of nodes in the resource description"
# These only carry a key of the resource description, which is what a user has to change.
_OF_KEYS = {
    "--job-name", "--nodes", "--time", "--account", "--partition", "--qos", "--time-limit", "--queue",
    "--setattr", "-J", "-nnodes", "-n", "-W", "-P", "-q", "-N", "-l select", "-l walltime", "-A",
    "--time-min", "-l min_walltime", "-l max_walltime", "-gpu", "--nslots", "--cores-per-slot", "--gpus-per-slot",
}  # fmt: skip


def optional_names(system: str) -> list[str]:
    """Returns the names of the header options that Ensemble adds of its own accord."""
    return [name for name in IN_HEADER[system] if name not in _OF_KEYS]


def advice(words: str, options: Sequence[str], request: JobRequest) -> str:
    """Returns what to change in a job with these header options, to which the site has said `words`."""
    names = optional_names(request.system)
    if users := concerned(words, request.users_options, names):
        return (
            f"This may concern {_listed(users)}, from `batch_options` or the machine file's `batch` section. "
            f"Otherwise check {_KEYS}."
        )
    own = [option for option in options if option not in request.users_options]
    if suspects := concerned(words, own, names):
        return f"Check {_KEYS}. {_how_to_drop(suspects, 'batch', request.machine)}"
    return (
        f"Check {_KEYS}. If the site refuses an option that Ensemble adds, `ensemble doctor` finds out which, "
        "and `batch.replace_options` in a machine file changes or drops it."
    )


def advice_for_call(words: str, argv: Sequence[str], machine: str) -> str:
    """Returns, as further lines, which option in a launcher's call its `words` may concern; or nothing."""
    suspects = concerned(words, argv, {name for names in IN_CALLS.values() for name in names})
    return f"\n{_how_to_drop(suspects, 'launch', machine)}" if suspects else ""


def _how_to_drop(suspects: dict[str, str], section: str, machine: str) -> str:
    return (
        f"This may concern {_listed(suspects)}, which Ensemble adds. To leave it out, save this as a machine file, "
        f"and name that file as `resource`:\n"
        f"    extends: {machine or 'MACHINE'}\n    {lines_that_drop(section, suspects)}"
    )


def _listed(options: dict[str, str]) -> str:
    return " or ".join(f"`{option}`" for option in options.values())
