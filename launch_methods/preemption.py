"""Renders what keeps a task running when Slurm gives notice of a preemption, by a TERM to each step."""

from launch_methods import options
from launch_methods.base import BASH, LaunchRequest, Site
from launch_methods.recipe import Recipe
from launch_methods.shell import quote

IGNORE_TERM = "trap '' TERM # The notice of a preemption must not come before the checkpoint signal."
# The ranks find each other's marks by listings, for the reasons in `barrier`.
_GUARD = """\
#!/bin/bash
# Stands between Slurm and a rank, and takes the TERM that gives notice of a preemption.
# After that a rank that fails waits for the others, which srun would kill while they save their work.
{reset}
has_notice=
trap 'has_notice=1' TERM
"$@"
status=$?
[[ $has_notice ]] || exit "$status"
ended={directory}.$SLURM_JOB_ID.$SLURM_STEP_ID
command -p mkdir -- "$ended" 2>/dev/null
: >"$ended/$SLURM_PROCID" || exit "$status"
while marks=("$ended"/*) && ((status && ${{#marks[@]}} < {size})); do
    command -p sleep {pause:g}
done
exit "$status"
"""


def guard(request: LaunchRequest, site: Site) -> tuple[list[str], dict[str, str]]:
    """Returns the words that go before a rank's command in a step, and their file; none without preemption."""
    if not site.notice_reach:
        return [], {}
    size, file = request.layout.size, request.file("guard.sh")
    text = _GUARD.format(
        reset=options.RESET, directory=quote(request.file("ended")), size=size, pause=0.2 + size // 100
    )
    return [BASH, file], {file: text}


def ignores_term(recipe: Recipe, site: Site) -> bool:
    """Returns whether the task starts with TERM ignored, since the notice would end it before its checkpoint signal.

    No other task does: its own `kill` would stop working, and so would the traps of its scripts.
    """
    return site.notice_reach == "all" and recipe.checkpoint_signal not in ("", "TERM")
