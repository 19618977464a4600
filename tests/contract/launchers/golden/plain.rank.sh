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
if ((0 <= _ens_rank && _ens_rank < 3)); then
    _ens_local=$((_ens_rank % 3))
    case $_ens_local in
        0) _ens_cpus=0,1 _ens_mask=0-1 _ens_gpus=0 _ens_devices=0 _ens_threads=1 ;;
        1) _ens_cpus=2,3 _ens_mask=2-3 _ens_gpus=1 _ens_devices=1 _ens_threads=1 ;;
        2) _ens_cpus=4,5 _ens_mask=4-5 _ens_gpus=2 _ens_devices=2 _ens_threads=1 ;;
    esac
    _ens_nodes=(n1)
    _ens_node=${_ens_nodes[_ens_rank / 3]}
fi
if ((3 <= _ens_rank && _ens_rank < 4)); then
    _ens_local=$(((_ens_rank - 3) % 1))
    case $_ens_local in
        0) _ens_cpus=0,1 _ens_mask=0-1 _ens_gpus=0 _ens_devices=0 _ens_threads=1 ;;
    esac
    _ens_nodes=(n3)
    _ens_node=${_ens_nodes[(_ens_rank - 3) / 1]}
fi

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
_ens_cut_short() { _ens_note cut_short 0 ''; _ens_failed 1; }
trap '_ens_code=$?; [[ -z $_ens_step ]] || _ens_left "$_ens_code"' EXIT
trap '_ens_step=; exit 129' HUP
trap '_ens_step=; exit 130' INT
trap '_ens_step=; exit 143' TERM
_ens_end() {
    _ens_step=
    builtin exit "$_ens_status"
}
_ens_after() {
    :
}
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

# The placement has the last word on GPUs.
[[ ${CUDA_VISIBLE_DEVICES-unset} == "$_ens_devices" ]] ||
    _ens_remark gpus "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-(unset)}"
export CUDA_VISIBLE_DEVICES=$_ens_devices CUDA_DEVICE_ORDER=PCI_BUS_ID
_ens_pin || :

# The command.
_ens_command=./md
if _ens_locate ./md; then _ens_command=$_ens_file; fi
_ens_step='command' _ens_detail=''
[[ ${PATH-} == "$_ens_path" ]] || _ens_detail="PATH=${PATH-}"
eval "$_ens_command"" -in 'run 1.in'"; _ens_code=$?

((_ens_code == 0)) || _ens_failed "$_ens_code"
_ens_after
_ens_end
