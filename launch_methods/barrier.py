"""Renders `rp_sync_ranks NAME`, RADICAL-Pilot's barrier over a task's ranks, on the shared file system.

A rank writes the number of its barrier to a file of its own. Rank 0 waits for all of those and writes the
number to `go`, which the others watch. So nothing is appended to, and a poll reads two files at any size.
"""

from launch_methods.base import LaunchRequest
from launch_methods.recipe import Recipe, texts_of
from launch_methods.shell import SOURCES_A_FILE, argument, quote

# The same in the launch script, which hands its functions on to the ranks, all but `_ens_*`.
_ENTRY = 'rp_sync_ranks() { _ens_sync "${1-}"; }'
ALONE = ["_ens_sync() { :; }", _ENTRY]
"""For a shell that has nobody to wait for."""

# The count is kept in the rank's file, since a variable would not outlive a subshell.
# A rank that has failed does not wait: the others may be stuck in MPI until the launcher sees it end.
# A rank may leave just after it has passed, so `left` is looked at before the awaited file, and not after.
_FUNCTIONS = r"""_ens_sync() { # NAME
    local round=0 name=${1//$'\n'/ } rank
    ((_ens_status == 0)) || _ens_end
    [[ -d $_ens_meet ]] || command -p mkdir -p -- "$_ens_meet" || exit
    [[ ! -e $_ens_meet/$_ens_rank ]] || IFS=' ' read -r round rank <"$_ens_meet/$_ens_rank"
    round=$((round + 1))
    printf '%s %s\n' "$round" "$name" >|"$_ens_meet/$_ens_rank" || exit
    ((_ens_rank == 0)) || { _ens_await go "$round" "$name"; return; }
    for ((rank = 1; rank < _ens_size; rank++)); do _ens_await "$rank" "$round" "$name"; done
    printf '%s %s\n' "$round" "$name" >|"$_ens_meet/go" || exit
}
_ens_await() { # FILE ROUND NAME; leaves the shell if that can never come
    local line why='' polls=0 pauses=(0.02 0.05 0.1 0.1 0.2 0.2 0.5 0.5 1)
    while :; do
        if IFS= read -r line 2>/dev/null <"$_ens_meet/$1" && [[ $line == "$2 "* ]]; then
            [[ $line != "$2 $3" ]] || return 0
            why="rank $1 is at '${line#* }' instead"
        fi
        [[ -z $why ]] || { echo "ensemble: rank $_ens_rank: rp_sync_ranks $3: $why" >&2; exit 1; }
        command -p sleep "${pauses[polls < 8 ? polls++ : 8]}"
        : <"$_ens_meet" # Makes an NFS client forget which files were missing.
        [[ ! -e $_ens_meet/left ]] || why='another rank has failed, or has ended without coming here'
    done
}
_ens_leave() {
    [[ -d $_ens_meet ]] || command -p mkdir -p -- "$_ens_meet" || return 0
    [[ -e $_ens_meet/left ]] || : >|"$_ens_meet/left"
}"""


def is_wanted(recipe: Recipe) -> bool:
    """Returns whether the task's text calls the function, or reads a file that may."""
    return any("rp_sync_ranks" in text or SOURCES_A_FILE.search(text) for text in _texts(recipe))


def _is_shared(request: LaunchRequest) -> bool:
    return request.layout.size > 1 and is_wanted(request.recipe)


def functions(request: LaunchRequest) -> list[str]:
    """Returns the wrapper's definition of the barrier, or nothing for a task that cannot call it."""
    if not _is_shared(request):
        return ALONE if is_wanted(request.recipe) else []
    # A rank of the last attempt may still live, on a node that has stopped answering.
    directory = f"{request.file('sync')}/{request.variables.get('ENSEMBLE_ATTEMPT', 1)}"
    return [f"_ens_meet={quote(directory)} _ens_size={request.layout.size}", _FUNCTIONS, _ENTRY]


def before_launch(request: LaunchRequest) -> list[str]:
    """Returns the line that removes the barrier's files of earlier attempts."""
    directory = quote(request.file("sync"))
    return [f"[[ ! -e {directory} ]] || command -p rm -rf -- {directory}"] if _is_shared(request) else []


def before_post_exec(request: LaunchRequest) -> list[str]:
    return ["((_ens_status == 0)) || _ens_leave"] if _is_shared(request) and request.recipe.post_exec else []


def at_exit(request: LaunchRequest) -> list[str]:
    """Returns the line by which a rank that ends tells the others not to wait for it."""
    if not _is_shared(request):
        return []
    if any("rp_sync_ranks" in text for text in _texts(request.recipe)):
        return ["_ens_leave"]
    # Most tasks that source a file never meet, and their healthy ranks are to write nothing.
    return ["[[ $_ens_status == 0 && ! -d $_ens_meet ]] || _ens_leave"]


def _texts(recipe: Recipe) -> list[str]:
    commands = (
        " ".join([recipe.prefix, program.executable, *map(argument, program.arguments)])
        for program in recipe.programs
    )
    return [*texts_of(recipe.pre_exec + recipe.post_exec), *commands]
