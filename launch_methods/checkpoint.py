"""Renders the timer that signals a task to write a checkpoint.

Each wrapper sends it: launchers differ in what they pass on.
"""

from launch_methods.recipe import Recipe
from launch_methods.shell import quote

# The timer waits on a pipe that the wrapper holds, so it uses no CPU, ends with the command, and is no job
# that a `wait` in the command would wait for.
# A line in that pipe sets it off at once: that is how a worker passes on the notice of a preemption.
# It dies of a TERM that is the signal, since the command has then got that too.
# It counts its own pauses, since the clock goes on in a suspension, and between them looks for a new deadline.
# The signal goes to the wrapper, whose shell runs the command's own text, and to each process under it that
# handles it: a script around the program, or a `tee` behind it, would die of it. If none does, the wrapper's
# children get it all the same.
FUNCTIONS = r"""_ens_timer() { # SIGNAL SECONDS before the deadline; if that is past, halfway to it
    local now left pause latest known=${ENSEMBLE_DEADLINE-} step=$(($2 / 4 + ENSEMBLE_RANKS / 100 + 1))
    [[ $1 == TERM ]] || trap '' "$1"
    printf -v now '%(%s)T' -1
    left=$((${known:-(1 << 62)} - now))
    left=$((left > $2 ? left - $2 : left > 1 ? left / 2 : 1))
    while ((left > 0)); do
        pause=$((left < step ? left : step))
        read -rt "$pause" && break
        (($? > 128)) || return
        left=$((left - pause))
        if read -r latest <"${ENSEMBLE_DEADLINE_FILE-}" && [[ $latest != "$known" ]]; then
            printf -v now '%(%s)T' -1
            known=$latest left=$((${latest:-(1 << 62)} - now - $2))
        fi
    done
    trap '' "$1"
    [[ /proc/$$/fd/199 -ef /dev/stdin ]] && _ens_warn "$1"
}
_ens_warn() { # SIGNAL
    local bit=$((1 << $(kill -l "$1") - 1)) file line pid index fields tree=("$$") takers=()
    local -A children=() handles=()
    for file in /proc/[0-9]*/stat; do
        read -r line <"$file" || continue
        read -ra fields <<<"${line##*) }"
        children[${fields[1]}]+=" ${line%% *}"
        handles[${line%% *}]=$(((fields[29] | fields[31]) & bit))
    done
    for ((index = 0; index < ${#tree[@]}; index++)); do
        for pid in ${children[${tree[index]}]-}; do
            tree+=("$pid")
            [[ ${handles[$pid]} == 0 ]] || takers+=("$pid")
        done
    done
    ((${#takers[@]})) || read -ra takers <<<"${children[$$]-}"
    kill -s "$1" $$ "${takers[@]}"
}"""


def functions(recipe: Recipe) -> list[str]:
    return [FUNCTIONS] if recipe.checkpoint_signal else []


def around(recipe: Recipe, command: list[str]) -> list[str]:
    """Returns the command's lines with the timer around them, if the task has a checkpoint signal."""
    if not recipe.checkpoint_signal:
        return command
    name = quote(recipe.checkpoint_signal)
    timer = f"_ens_timer {name} {round(recipe.checkpoint_before)}"
    return [
        f"_ens_trap=$(trap -p {name})",
        f"trap : {name}",
        f"exec 199> >(set +eu +f; IFS=$' \\t\\n'; {timer} <&0 &>/dev/null &)",
        *command,
        "exec 199>&-",
        'eval "$_ens_trap"',
    ]
