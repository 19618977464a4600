"""Renders what keeps a task running when Slurm gives notice of a preemption, by a TERM to each step."""

from launch_methods import options
from launch_methods.base import LaunchMethod, LaunchRequest, Site
from launch_methods.recipe import Recipe
from launch_methods.shell import quote

IGNORE_TERM = "trap '' TERM # The notice of a preemption must not come before the checkpoint signal."
BLOCK_TERM = "env --block-signal=TERM"
"""Goes before a launcher's daemon, which would handle the notice even if it had inherited that as ignored."""
CAN_BLOCK_TERM = f"{BLOCK_TERM} true 2>/dev/null"
"""It takes coreutils 8.31."""
UNBLOCK_TERM = "env --default-signal=TERM"

# The ranks find each other's marks by listings, for the reasons in `barrier`.
_GUARD = """\
#!/bin/bash
# Stands between the launcher and a rank, and takes the TERM that gives notice of a preemption.
# After that a rank that fails waits for the others, which would be killed while they save their work.
{reset}
has_notice=
trap 'has_notice=1' TERM
"$@"
status=$?
ended={directory}
if [[ -z $has_notice ]]; then
    # The TERM that the others get next is the launcher's.
    ((status == 0)) || : >|"$ended.failed"
elif [[ ! -e $ended.failed ]]; then
    command -p mkdir -- "$ended" 2>/dev/null
    : >"$ended/${rank_variable}" && while marks=("$ended"/*) && ((status && ${{#marks[@]}} < {size})); do
        command -p sleep {pause:g}
    done
fi
# Launchers tell a rank that was killed from one that has failed.
((status != 137)) || kill -KILL $$
exit "$status"
"""


def needs_guard(method: LaunchMethod, request: LaunchRequest, site: Site) -> bool:
    is_alone = method.single_node and request.layout.size == 1
    return bool(site.notice_reach) and method.takes_guard and not is_alone


def guard(method: LaunchMethod, request: LaunchRequest) -> str:
    """Returns the script that runs each rank's wrapper in a job that can be preempted."""
    size = request.layout.size
    return _GUARD.format(
        reset=options.RESET,
        directory=quote(request.file(f"ended-{request.attempt}")),
        rank_variable=method.rank_variable,
        size=size,
        pause=0.2 + size // 100,
    )


def ignores_term(recipe: Recipe, site: Site) -> bool:
    """Returns whether the task starts with TERM ignored, since the notice would end it before its checkpoint signal.

    No other task does: its own `kill` would stop working, and so would the traps of its scripts.
    """
    return site.notice_reach == "all" and recipe.checkpoint_signal not in ("", "TERM")
