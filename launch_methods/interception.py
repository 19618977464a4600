"""Intercepts the commands by which a task's own text could end the script or take over its EXIT trap.

That text runs in the script's shell, so that `cd`, `export` and `module load` carry over. A DEBUG trap sees each of
its commands just before it runs, in sourced files and functions too. It also loads conda's hook when that is needed.

Shell functions named `exec` and `trap` could not do this: a function's redirections are undone when it returns, and
its ERR and RETURN traps are its own. A task whose text is too plain to do any of that
gets none of this.
"""

from functools import lru_cache

from launch_methods.recipe import ForRank, Recipe, texts_of
from launch_methods.shell import SOURCES_A_FILE, quote
from resource_configs.regexes import regex

_MENTION = regex(r"\b(?:trap|activate|deactivate)\b")

# One assignment, or one call of a command that neither ends the shell nor leaves a trap, a function or a job in it.
_PLAIN_ENTRY = regex(
    r"\s*(?:[A-Za-z_]\w*=[^\s;&|()`]*"
    r"|(?:export|unset|umask|ulimit|cd|mkdir|cp|ln|mv|rm|touch|echo|true|:)(?:[ \t][^\n;&|()`]*)?)\s*"
)

_STATE = """\
_ens_pending=''    # What would not run if the shell ended now.
_ens_ending=''     # The command that ends the shell, and its place.
_ens_goes_on=''    # Whether the command has more to run after each file that it sources.
_ens_is_meant=''   # Whether that is an `exit` which an entry spells out.
_ens_entries=''    # The text of the entries so far.
_ens_actions=('')  # The user's EXIT traps.
_ens_may_trap=''   # Whether a step may have set any trap, even unseen.
_ens_has_trapped=0"""

# `_ens_intercept` gets the positional parameters for `exec "$@"`, and then `$_`, which the call would change.
_INTERCEPT = r"""_ens_intercept() { # PARAMETER... LAST_ARGUMENT
    local _ens_whole=$BASH_COMMAND _ens_text="${BASH_COMMAND#\\} " _ens_word
    case ${_ens_pending:+$_ens_whole} in *trap\ * | set\ *+*T* | *functrace*) _ens_may_trap=1 ;; esac
    # Find the command's name, behind any assignments.
    while _ens_word=${_ens_text%% *} _ens_text=${_ens_text#* }; do
        case $_ens_word in *[\"\'\`\\\(\{]*) return 0 ;; builtin | command | *=*) ;; *) break ;; esac
    done
    case "$_ens_word $_ens_text" in
    conda\ *activate\ * | mamba\ *activate\ * | micromamba\ *activate\ *) _ens_load_hook "$_ens_word" ;;
    'trap - DEBUG ') return 0 ;;
    # Give way to the user's traps. Under `set -T` they would fire in nested functions too.
    trap\ *\ RETURN\ *) set +T; _ens_watch='' ;;
    trap\ *\ DEBUG\ *) set +T; _ens_watch='' _ens_unwatch='' ;;
    esac
    ((BASHPID == _ens_shell)) || return 0
    case "$_ens_word $_ens_text" in
    trap\ *)
        # A function stands in for this one call, to take the EXIT trap back right after it.
        _ens_has_trapped=1
        unset -f trap
        # shellcheck disable=SC2064
        [[ -o posix || " $_ens_text" != *\ @(EXIT|exit|0)\ * ]] ||
            trap() { unset -f trap; builtin trap "$@" && _ens_reclaim_exit; }
        ;;
    exit\ *) _ens_reclaim_exit; _ens_note_ending ;;
    exec\ *)
        # With only redirections, which BASH_COMMAND lists last, it replaces no shell.
        [[ $_ens_text != *([0-9])[\<\>\&\{]* ]] || return 0
        set -- "${@:1:$#-1}"
        (eval "set -- $_ens_text"; (($#))) || return 0
        _ens_reclaim_exit
        _ens_note_ending
        [[ $_ens_pending ]] || (eval "$_ens_whole")
        exit $?
        ;;
    'set -n ' | 'set -o noexec ') _ens_note_ending; exit 0 ;;
    esac
}
_ens_note_ending() { # Of the command that is about to end the shell. Only the first counts.
    [[ -z $_ens_ending ]] || return 0
    _ens_ending=$_ens_whole
    if [[ ${BASH_SOURCE[2]-} != "${BASH_SOURCE[0]}" ]]; then
        _ens_ending="${BASH_SOURCE[2]-}, line ${BASH_LINENO[1]}: $_ens_whole"
        # In one of the file's functions, it may be the end of the command's own work.
        [[ $_ens_step != command || -z $_ens_goes_on || ${FUNCNAME[*]:2} != +(source?)main ]] ||
            _ens_pending='the rest of the command'
    elif [[ $_ens_word == exit && $_ens_entries == *exit*([[:blank:]])"${_ens_text%% *}"* ]]; then
        _ens_is_meant=1
    fi
}"""

# The trap's text holds the number of the user's action, so `trap -p` can save and restore it as any other.
_EXIT = r"""_ens_reclaim_exit() { # Puts the script's EXIT trap back, with the user's action as its last part.
    ((_ens_has_trapped && BASHPID == _ens_shell)) || return 0
    unset -f trap
    eval "set -- $(trap -p EXIT)" # trap -- ACTION EXIT
    [[ ${3-} != '_ens_on_exit $? '+([0-9]) ]] || return 0
    [[ ${3--} != - ]] || set -- '' '' ''
    _ens_actions+=("$3")
    # shellcheck disable=SC2064  # The number is to expand now.
    trap "_ens_on_exit \$? $((${#_ens_actions[@]} - 1))" EXIT
}
_ens_on_exit() { # STATUS ACTION
    # A user's action that was appended to this trap's text comes here again.
    [[ -z $_ens_is_exiting ]] || { _ens_return "$1"; eval "${_ens_actions[$2]}"; return "$1"; }
    set +ae
    _ens_is_exiting=1 _ens_action=${_ens_actions[$2]}
    _ens_leave_posix_mode
    # Within this trap, the real `exit` would end the shell on the spot, and could hide a failure.
    exit() {
        _ens_code=${1-$?}
        ((BASHPID == _ens_shell)) || builtin exit "$_ens_code"
        [[ -z $_ens_step ]] || _ens_left "$_ens_code"
        _ens_status=$((_ens_status ? _ens_status : ${1-0}))
        _ens_end
    }
    [[ -z $_ens_step ]] || _ens_left "$1"
    ((_ens_status)) || _ens_status=$1
    _ens_end
}
_ens_run_action() { # Runs the user's EXIT trap, once and from within the script's.
    [[ $_ens_is_exiting ]] || { _ens_reclaim_exit; exit "$_ens_status"; }
    local _ens_text=$_ens_action
    _ens_action=
    _ens_return "$_ens_status" && :
    eval "$_ens_text"
}
_ens_return() { return "$1"; }"""

_CUT_SHORT = r"""_ens_cut_short() { # A step has ended the shell with status 0, though more was to run.
    if [[ -z $_ens_is_meant ]]; then
        echo "ensemble: $_ens_step has ended the shell before $_ens_pending${_ens_ending:+: $_ens_ending}" >&2
        _ens_note cut_short 0 "$_ens_ending"
        _ens_failed 1
    elif [[ $_ens_step == pre_* ]]; then
        echo "ensemble: ${_ens_rank+rank $_ens_rank: }the command is skipped, as $_ens_step says '$_ens_ending'" >&2
        _ens_remark skipped "$_ens_step \`$_ens_detail\`"
    fi
}"""

# A job has no function `conda`, since shells do not export it. Mamba 1 has no hook of its own.
LOAD_HOOK = r"""_ens_load_hook() { # conda, mamba or micromamba
    local _ens_program _ens_hook
    ! declare -F "$1" >/dev/null || return 0
    if [[ $1 == conda ]]; then
        _ens_program=$(type -P conda) || _ens_program=${CONDA_EXE-}
        # Reading the file saves two starts of Python.
        _ens_hook=$(cat "${_ens_program%/*}/../etc/profile.d/conda.sh" 2>/dev/null) ||
            _ens_hook=$("$_ens_program" shell.bash hook 2>/dev/null) || return 0
    else
        _ens_program=$(type -P "$1") || _ens_program=${MAMBA_EXE-}
        _ens_hook=$("$_ens_program" shell hook --shell bash 2>/dev/null) || return 0
    fi
    eval "$_ens_hook" || :
}"""

# The test comes before every command, so it has no extended pattern, which is slow on long text. Its braces hide it
# from `set -x`. It is one line, since each further one would be added to the line numbers of the user's files.
_SWITCHES = r"""_ens_debug='{ case "$BASH_COMMAND " in _ens_*) ;;'
_ens_debug+=' *trap\ * | *exec\ * | *exit\ * | *activate\ * | set\ *) ((0)) ;;'
_ens_debug+=' esac; } 2>/dev/null || _ens_intercept "$@" "$_"'
_ens_watch='set -T; trap "$_ens_debug" DEBUG' _ens_unwatch='trap - DEBUG; set +T'"""
WATCH, UNWATCH = 'eval "$_ens_watch"', 'eval "$_ens_unwatch"'

OWN_SHELL = ["_ens_shell=$BASHPID _ens_is_exiting='' _ens_action=''", "trap '_ens_on_exit $? 0' EXIT"]
"""Makes the current shell, or a subshell, the one whose end is handled."""
FUNCTIONS = [_STATE, _INTERCEPT, _EXIT, _CUT_SHORT, LOAD_HOOK, _SWITCHES, *OWN_SHELL]
"""The definitions that `WATCH` needs."""
RUN_USERS_TRAP = "{ set +x; } 2>/dev/null; ((BASHPID != _ens_shell)) || _ens_run_action"
"""The first thing to do at the script's end: what follows may kill the shell."""
LEFT_NOTHING = "[[ -z $_ens_may_trap${!:-} ]] && ! shopt -q expand_aliases"
"""Tests that the watched steps have left no trap, background process or alias, which would need the shell."""


def is_wanted(recipe: Recipe) -> bool:
    """Returns whether the task has text that needs watching."""
    if recipe.pre_launch or recipe.post_launch:
        return True
    return not (are_plain(recipe.pre_exec) and are_plain(recipe.post_exec)) or command_needs_it(recipe)


@lru_cache(maxsize=256)
def are_plain(entries: tuple[str | ForRank, ...]) -> bool:
    """Returns whether a step's entries can do no more to the shell than change variables, limits and directory."""
    return all(map(_PLAIN_ENTRY.fullmatch, texts_of(entries)))


def around_command(recipe: Recipe, lines: list[str]) -> list[str]:
    """Returns the command's lines, watched only where that may be needed: it makes loops of built-ins much slower."""
    if command_needs_it(recipe):
        return [WATCH, *lines, UNWATCH]
    if are_plain(recipe.pre_exec):
        return lines
    names = sorted({word for command in recipe.commands for word in command.split()[:1]})
    if_function = [f"! declare -F -- {quote(name)} >/dev/null || {WATCH}" for name in names]
    return [*if_function, *lines, UNWATCH]


def command_needs_it(recipe: Recipe) -> bool:
    return any(map(_may_need_it, recipe.commands))


@lru_cache(maxsize=256)
def _may_need_it(command: str) -> bool:
    return bool(_MENTION.search(command) or SOURCES_A_FILE.search(command))
