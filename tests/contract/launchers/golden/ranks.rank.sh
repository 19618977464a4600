#!/bin/bash
# Every rank of melt/run/md runs this.
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null

# Linux does not use this limit. By it the node's worker knows the rank's processes, even after `env -i`.
[[ -z ${ENSEMBLE_MARK-} ]] ||
    { ulimit -Sx "$ENSEMBLE_MARK" && ulimit -Hx $((0x7fffffffffffffff - $$)); } 2>/dev/null

# Which rank this is, and its place.
_ens_rank=${SLURM_PROCID:?"is not set: run task.0.launch.sh"}
_ens_local=$((_ens_rank % 2))
case $_ens_local in
    0) _ens_cpus=0,1,2,3,4,5,6,7 _ens_mask=0-7 _ens_gpus=0 _ens_devices=0 _ens_threads=1 ;;
    1) _ens_cpus=8,9,10,11,12,13,14,15 _ens_mask=8-15 _ens_gpus=2 _ens_devices=2 _ens_threads=1 ;;
esac
_ens_nodes=(n2 n3)
_ens_node=${_ens_nodes[_ens_rank / 2]}

# Helpers.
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
    _ens_leave
    builtin exit "$_ens_status"
}
_ens_later_steps() {
    ((_ens_status == 0)) || _ens_leave
    eval "$_ens_watch"
    if ((_ens_rank == 3)); then _ens_step=post_exec _ens_pending='' _ens_detail=date; _ens_entries+=$_ens_detail; eval "$_ens_detail"; _ens_check $?; _ens_reclaim_exit; fi
    _ens_pending=''
    eval "$_ens_unwatch"
}
_ens_after() {
    _ens_later_steps; _ens_check $?
}
_ens_meet=/run/task.0/task.0.sync/1 _ens_size=4
_ens_sync() { # NAME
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
}
rp_sync_ranks() { _ens_sync "${1-}"; }
_ens_origin=/home/me _ens_path=$PATH
_ens_locate() { # NAME; if that is a file here or beside the workflow, sets _ens_file to its path
    [[ $1 == *[/\ ]* ]] || ! { hash -- "$1" || type -- "$1"; } &>/dev/null || return 1
    for _ens_file in "$1" "$_ens_origin/$1"; do
        [[ -f $_ens_file ]] || { [[ $1 == /* ]] && return 1; continue; }
        [[ $_ens_file == /* || $_ens_file == ./* ]] || _ens_file=./$_ens_file
        printf -v _ens_file %q "$_ens_file"
        return 0
    done
    return 1
}
_ens_read_mask() {
    IFS= read -rd '' _ens_now </proc/self/status || :
    local start=${_ens_now%Cpus_allowed_list:*}$'Cpus_allowed_list:\t'
    _ens_now=${_ens_now:${#start}} _ens_now=${_ens_now%%$'\n'*}
}
_ens_pin() {
    _ens_read_mask
    local before=$_ens_now lack=
    [[ $before != "$_ens_mask" ]] || return 0
    PATH=$_ens_path command taskset -cp "$_ens_mask" $$ &>/dev/null && _ens_read_mask
    [[ $_ens_now != "$_ens_mask" ]] || return 0
    [[ $_ens_now == "$before" ]] || PATH=$_ens_path command taskset -cp "$before" $$ &>/dev/null
    PATH=$_ens_path type -P taskset >/dev/null || lack=', and no taskset on PATH'
    _ens_note unpinned 0 "planned CPUs $_ens_mask, open CPUs $before$lack"
    return 1
}
read -r _ens_host </proc/sys/kernel/hostname
[[ ${_ens_host%%.*} == "${_ens_node%%.*}" || ${SLURMD_NODENAME-} == "$_ens_node" ]] ||
    _ens_note misplaced 0 "$_ens_host"

# The environment.
export ENSEMBLE_TASK=melt/run/md
export ENSEMBLE_RANKS=4
export RP_RANKS=4
export ENSEMBLE_SANDBOX=/run/task.0
export RP_TASK_SANDBOX=/run/task.0
export ENSEMBLE_SHARED=/run
export RP_PILOT_SANDBOX=/run
export RP_PILOT_STAGING=/run
export NODE_LFS_PATH=${TMPDIR:-/tmp} RP_TMP=${TMPDIR:-/tmp}
# shellcheck disable=SC2034  # For the task's own text.
SHARED=$ENSEMBLE_SHARED
export ENSEMBLE_RANK=$_ens_rank RP_RANK=$_ens_rank ENSEMBLE_LOCAL_RANK=$_ens_local
export ENSEMBLE_NODE=$_ens_node ENSEMBLE_CPUS=$_ens_cpus ENSEMBLE_GPUS=$_ens_gpus
export OMP_NUM_THREADS=$_ens_threads
export CUDA_VISIBLE_DEVICES=$_ens_devices CUDA_DEVICE_ORDER=PCI_BUS_ID
cd -- "$ENSEMBLE_SANDBOX" || exit

eval "$_ens_watch"
if ((_ens_rank == 0)); then _ens_step=pre_exec _ens_pending='the command' _ens_detail=./unpack; _ens_entries+=$_ens_detail; eval "$_ens_detail"; _ens_check $?; _ens_reclaim_exit; fi
_ens_step=pre_exec _ens_pending='the command' _ens_detail='rp_sync_ranks unpacked'; _ens_entries+=$_ens_detail; eval "$_ens_detail"; _ens_check $?; _ens_reclaim_exit
_ens_pending=''
eval "$_ens_unwatch"

# The placement has the last word on GPUs.
[[ ${CUDA_VISIBLE_DEVICES-unset} == "$_ens_devices" ]] ||
    _ens_remark gpus "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-(unset)}"
export CUDA_VISIBLE_DEVICES=$_ens_devices CUDA_DEVICE_ORDER=PCI_BUS_ID
_ens_pin || :

# The command.
! declare -F -- ./md >/dev/null || eval "$_ens_watch"
_ens_command=./md
if _ens_locate ./md; then _ens_command=$_ens_file; fi
_ens_step='command' _ens_detail=''
[[ ${PATH-} == "$_ens_path" ]] || _ens_detail="PATH=${PATH-}"
eval "$_ens_command"; _ens_code=$?
eval "$_ens_unwatch"

((_ens_code == 0)) || _ens_failed "$_ens_code"
_ens_after
_ens_end
