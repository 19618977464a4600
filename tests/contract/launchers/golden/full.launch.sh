#!/bin/bash
# Starts melt/run/md. Run this, in a job with the same nodes, to start it again.
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null
_ens_report=/run/task.0/task.0.report
_ens_status=0 _ens_code=0 _ens_step='' _ens_detail=''
_ens_note() { # KIND STATUS DETAIL
    printf '%s\t%s\t%s\t%s\t%s\n' \
        "$1" "${_ens_rank-}" "${_ens_node-}" "$2" "${3//[$'\t\n']/ }" >>"$_ens_report"
}
_ens_remark() { # KIND DETAIL; unless another rank has made it
    local start=
    [[ ! -s $_ens_report ]] || IFS= read -rd '' -n 4096 start <"$_ens_report" || :
    [[ $'\n'$start == *$'\n'"$1"$'\t'* ]] || _ens_note "$1" 0 "$2"
}
_ens_failed() { # STATUS
    ((_ens_status)) || _ens_status=$1
    local who=${_ens_rank+rank $_ens_rank on $_ens_node: }
    echo "ensemble: $who${_ens_step/exit/command} failed with status $1" >&2
    _ens_note "$_ens_step" "$1" "$_ens_detail"
}
_ens_check() { # STATUS; leaves if the step has failed
    (($1 == 0)) || { _ens_failed "$1"; _ens_end; }
}
_ens_left() { # STATUS; the user's text has called `exit`, or failed under `set -e`
    set +e
    [[ $_ens_step != command ]] || _ens_step='exit'
    if (($1)); then _ens_failed "$1"; elif [[ ${_ens_pending-} ]]; then _ens_cut_short; fi
    [[ $_ens_step != exit ]] || _ens_after
    _ens_end
}
_ens_leave_posix_mode() {
    [[ -o posix ]] || return 0
    local OPTIND=1 letter=${POSIXLY_CORRECT:-y} is_exported=
    ! compgen -e POSIXLY_CORRECT >/dev/null || is_exported=1
    set +o posix
    shopt -u inherit_errexit 2>/dev/null || :
    [[ -z $is_exported ]] || { getopts "${letter::1}" POSIXLY_CORRECT "-${letter::1}"; export POSIXLY_CORRECT; }
}
_ens_leave_posix_mode
_ens_pending=''    # What would not run if the shell ended now.
_ens_ending=''     # The command that ends the shell, and its place.
_ens_goes_on=''    # Whether the command has more to run after each file that it sources.
_ens_is_meant=''   # Whether that is an `exit` which an entry spells out.
_ens_entries=''    # The text of the entries so far.
_ens_actions=('')  # The user's EXIT traps.
_ens_may_trap=''   # Whether a step may have set any trap, even unseen.
_ens_has_trapped=0
_ens_intercept() { # PARAMETER... LAST_ARGUMENT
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
}
_ens_reclaim_exit() { # Puts the script's EXIT trap back, with the user's action as its last part.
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
_ens_return() { return "$1"; }
_ens_cut_short() { # A step has ended the shell with status 0, though more was to run.
    if [[ -z $_ens_is_meant ]]; then
        echo "ensemble: $_ens_step has ended the shell before $_ens_pending${_ens_ending:+: $_ens_ending}" >&2
        _ens_note cut_short 0 "$_ens_ending"
        _ens_failed 1
    elif [[ $_ens_step == pre_* ]]; then
        echo "ensemble: ${_ens_rank+rank $_ens_rank: }the command is skipped, as $_ens_step says '$_ens_ending'" >&2
        _ens_remark skipped "$_ens_step \`$_ens_detail\`"
    fi
}
_ens_load_hook() { # conda, mamba or micromamba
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
}
_ens_debug='{ case "$BASH_COMMAND " in _ens_*) ;;'
_ens_debug+=' *trap\ * | *exec\ * | *exit\ * | *activate\ * | set\ *) ((0)) ;;'
_ens_debug+=' esac; } 2>/dev/null || _ens_intercept "$@" "$_"'
_ens_watch='set -T; trap "$_ens_debug" DEBUG' _ens_unwatch='trap - DEBUG; set +T'
_ens_shell=$BASHPID _ens_is_exiting='' _ens_action=''
trap '_ens_on_exit $? 0' EXIT
trap '_ens_step=; exit 129' HUP
trap '_ens_step=; exit 130' INT
trap '_ens_step=; exit 143' TERM
_ens_end() {
    _ens_step=
    { set +x; } 2>/dev/null; ((BASHPID != _ens_shell)) || _ens_run_action
    builtin exit "$_ens_status"
}
_ens_later_steps() {
    (
        _ens_shell=$BASHPID _ens_is_exiting='' _ens_action=''
        trap '_ens_on_exit $? 0' EXIT
        eval "$_ens_watch"
        _ens_step=post_exec _ens_pending='' _ens_detail='rm -f scratch'; _ens_entries+=$_ens_detail; eval "$_ens_detail"; _ens_check $?; _ens_reclaim_exit
        _ens_pending=''
        eval "$_ens_unwatch"
        _ens_end
    ) || _ens_status=$?
    eval "$_ens_watch"
    _ens_step=post_launch _ens_pending='' _ens_detail=date; _ens_entries+=$_ens_detail; eval "$_ens_detail"; _ens_check $?; _ens_reclaim_exit
    _ens_pending=''
    eval "$_ens_unwatch"
}
_ens_after() {
    _ens_later_steps; _ens_check $?
}

export ENSEMBLE_TASK=melt/run/md
export ENSEMBLE_RANKS=6
export RP_RANKS=6
export ENSEMBLE_SANDBOX=/run/task.0
export RP_TASK_SANDBOX=/run/task.0
export ENSEMBLE_SHARED=/run
export RP_PILOT_SANDBOX=/run
export RP_PILOT_STAGING=/run
export NODE_LFS_PATH=${TMPDIR:-/tmp} RP_TMP=${TMPDIR:-/tmp}
# shellcheck disable=SC2034  # For the task's own text.
SHARED=$ENSEMBLE_SHARED
cd -- /run/task.0 || exit
eval "$_ens_watch"
_ens_step=pre_launch _ens_pending='the command' _ens_detail=date; _ens_entries+=$_ens_detail; eval "$_ens_detail"; _ens_check $?; _ens_reclaim_exit
_ens_pending=''
eval "$_ens_unwatch"

declare -A _ens_before
_ens_names() {
    compgen -v | while IFS= read -r _ens_name; do
        case $_ens_name in
            _ | _ens_* | BASH* | DIRSTACK | EPOCH* | FUNCNAME | GROUPS | HISTCMD | LINENO) ;;
            OLDPWD | PIPESTATUS | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM) ;;
            *) echo "$_ens_name" ;;
        esac
    done
}
_ens_remember() {
    local IFS=$'\n'
    for _ens_name in $(_ens_names); do _ens_before[$_ens_name]=${!_ens_name-}; done
}
_ens_changes() (
    set +eu
    IFS=$' \t\n'
    for _ens_name in "${!_ens_before[@]}"; do
        declare -p "$_ens_name" &>/dev/null || echo "unset $_ens_name"
    done
    for _ens_name in $(_ens_names); do
        [[ ${_ens_before[$_ens_name]+set} && ${_ens_before[$_ens_name]} == "${!_ens_name}" ]] ||
            declare -p "$_ens_name"
    done
    for _ens_name in $(compgen -A function -X '_ens_*'); do declare -f "$_ens_name"; done
    declare -Fx
    printf 'cd -- %q || exit\numask %s\nulimit -Ss %s 2>/dev/null\n' "$PWD" "$(umask)" "$(ulimit -Ss)"
)
_ens_job=$(export -p)
export OMP_NUM_THREADS=4
unset OMP_PLACES OMP_PROC_BIND
export CASE="${HOME-}"/case
_ens_remember
# So that `unset` shows as a change. It is not exported, so pre_exec's programs do not see it.
[[ ${CUDA_VISIBLE_DEVICES+set} ]] || CUDA_VISIBLE_DEVICES='' _ens_before[CUDA_VISIBLE_DEVICES]=''
eval "$_ens_watch"
_ens_step=pre_exec _ens_pending='the command' _ens_detail='module load md'; _ens_entries+=$_ens_detail; eval "$_ens_detail"; _ens_check $?; _ens_reclaim_exit
_ens_pending=''
eval "$_ens_unwatch"
# Private, and removed after the launch: pre_exec may have fetched a token.
(umask 077 && : >|/run/task.0/task.0.env)
_ens_changes >|/run/task.0/task.0.env

_ens_step=
(
    set +aefuC +o pipefail; unset IFS
    # The launcher gets the job's environment, not pre_exec's.
    { for _ens_name in $(compgen -e); do unset "$_ens_name"; done; eval "$_ens_job"; } 2>/dev/null
    cd -- /run/task.0 || exit
    [[ ${TMPDIR-} != */pbs.[0-9]* ]] || export TMPDIR=/tmp
    exec mpiexec -n 6 --ppn 3 --hostfile /run/task.0/task.0.hosts --cpu-bind none /bin/bash /run/task.0/task.0.rank.sh
) || _ens_status=$?
command -p rm -f -- /run/task.0/task.0.env
((_ens_status == 0)) || command -p rm -f -- /run/task.0/task.0.report.failed
_ens_after
_ens_end
