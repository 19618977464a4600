"""Renders `rp_sync_ranks NAME`, RADICAL-Pilot's barrier over a task's ranks, on the shared file system.

A rank that arrives makes an empty file, its mark, called `ROUND:RANK:NAME` in the directory `in`. Rank 0 waits for
all of those, and makes its own mark one directory up, where the others look. So they list only a few files at any size.

Ranks learn of each other from listings alone. A host remembers for up to a minute that a name was missing, or how
long a file was, but a listing is fresh.
"""

from launch_methods.base import LaunchRequest
from launch_methods.recipe import Recipe, texts_of
from launch_methods.shell import SOURCES_A_FILE, argument, quote

# The same in the launch script, which hands its functions on to the ranks, all but `_ens_*`.
_ENTRY = 'rp_sync_ranks() { _ens_sync "${1-}"; }'
ALONE = ["_ens_sync() { :; }", _ENTRY]
"""For a shell that has nobody to wait for."""

# The subshell keeps the user's options away from the listings. So the count is in a file, which only its rank reads.
# A rank that has failed does not wait: the others may be stuck in MPI until the launcher sees it end.
# A rank may leave just after it has passed, so `left` is looked for before the marks, and not after.
# A `mkdir` that finds the directory there makes its host forget that it was missing. `mkdir -p` would trust the memory.
_FUNCTIONS = r"""_ens_sync() { # NAME
    ((_ens_status == 0)) || _ens_end
    (
        set +fC; shopt -s nullglob; shopt -u failglob; unset GLOBIGNORE
        local round=0 name=${1//[$'\n'\/]/ } last='' own=$_ens_meet/in/$_ens_rank
        name=${name:0:50}
        _ens_meeting_place || exit
        [[ ! -e $own ]] || IFS= read -r last <"$own"
        [[ -z $last ]] || round=${last%%:*}
        local mark=$((++round)):$_ens_rank:$name marks=$_ens_meet/in
        ((_ens_rank)) || { _ens_await "$marks" $((_ens_size - 1)) "$round" "$name"; marks=$_ens_meet; }
        printf '%s\n' "$mark" >"$own" && : >"$marks/$mark" || exit
        [[ -z $last ]] || command -p rm -f -- "$marks/$last"
        ((_ens_rank == 0)) || _ens_await "$_ens_meet" 1 "$round" "$name"
    ) || exit
}
_ens_await() { # DIRECTORY RANKS ROUND NAME; waits for so many marks, and exits if they can never come
    local mark rank why='' come=() polls=0 pauses=(0.02 0.05 0.1 0.1 0.2 0.2 0.5 0.5 1)
    while :; do
        for mark in "$1/$3":*; do
            mark=${mark#"$1/$3":} rank=${mark%%:*}
            if [[ ${mark#*:} == "$4" ]]; then come[rank]=1; else why="rank $rank is at '${mark#*:}' instead"; fi
        done
        ((${#come[@]} < $2)) || return 0
        [[ -z $why ]] || { echo "ensemble: rank $_ens_rank: rp_sync_ranks $4: $why" >&2; exit 1; }
        command -p sleep "${pauses[polls < 8 ? polls++ : 8]}"
        for mark in "$_ens_meet"/left*; do why='another rank has failed, or has ended without coming here'; done
    done
}
_ens_meeting_place() {
    for _ in 1 2 3 4; do
        [[ ! -d $_ens_meet/in ]] || return 0
        command -p mkdir -- "${_ens_meet%/*}" "$_ens_meet" "$_ens_meet/in" 2>/dev/null || :
    done
    command -p mkdir -p -- "$_ens_meet/in" # This one says what is wrong.
}
_ens_leave() {
    _ens_meeting_place || return 0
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
    directory = f"{request.file('sync')}/{request.attempt}"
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
