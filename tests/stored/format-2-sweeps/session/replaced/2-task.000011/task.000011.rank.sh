#!/bin/bash
# pipeline.0000/stage.0000/table runs this. Run it to start the task again.
[[ ${ENSEMBLE_MARK-} == 5541011336630108172 ]] || . /dev/stdin <<'DONE_BY_THE_WORKER_5541011336630108172'
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null
_ens_leave_posix_mode() {
    [[ -o posix ]] || return 0
    local OPTIND=1 letter=${POSIXLY_CORRECT:-y} is_exported=
    ! compgen -e POSIXLY_CORRECT >/dev/null || is_exported=1
    set +o posix
    shopt -u inherit_errexit 2>/dev/null || :
    [[ -z $is_exported ]] || { getopts "${letter::1}" POSIXLY_CORRECT "-${letter::1}"; export POSIXLY_CORRECT; }
}
_ens_leave_posix_mode
[[ $PWD == /tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000011 ]] || cd -- /tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000011 || exit
export ENSEMBLE_DEADLINE=''
export ENSEMBLE_DEADLINE_FILE=/tmp/sweep-study/sessions/stored-20261231-054907/jobs/1/deadline
export RP_SESSION_ID=stored-20261231-054907
export RP_PILOT_ID=pilot.0000
export RP_RESOURCE=local.localhost
export ENSEMBLE_SESSION=/tmp/sweep-study/sessions/stored-20261231-054907
export RP_SESSION_SANDBOX=/tmp/sweep-study/sessions/stored-20261231-054907
export RP_RESOURCE_SANDBOX=/tmp/sweep-study/sessions
export ENSEMBLE_SHARED=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox
export RP_PILOT_SANDBOX=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox
export RP_PILOT_STAGING=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox
export ENSEMBLE_NODE=vm
export ENSEMBLE_RANK=0
export RP_RANK=0
export ENSEMBLE_LOCAL_RANK=0
export ENSEMBLE_RANKS=1
export RP_RANKS=1
export NODE_LFS_PATH=/tmp
export RP_TMP=/tmp
export ENSEMBLE_TASK=pipeline.0000/stage.0000/table
export ENSEMBLE_ATTEMPT=1
export RP_TASK_ID=task.000011
export RP_UNIT_ID=task.000011
export RP_TASK_NAME=task.000011,table,stage.0000,None,pipeline.0000,None
export RP_UNIT_NAME=task.000011,table,stage.0000,None,pipeline.0000,None
export ENSEMBLE_SANDBOX=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000011
export RP_TASK_SANDBOX=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000011
export PWD=/tmp/sweep-study/sessions/stored-20261231-054907/sandbox/task.000011
export ENSEMBLE_CPUS=0
export ENSEMBLE_GPUS=''
export OMP_NUM_THREADS=1
export CUDA_VISIBLE_DEVICES=''
export CUDA_DEVICE_ORDER=PCI_BUS_ID
export RP_CORES_PER_RANK=1
export RP_GPUS_PER_RANK=0
export ENSEMBLE_AFTER=/tmp/sweep-study/sessions/stored-20261231-054907/after/37a96693d06f4dcc9ed7.csv
taskset -cp 0 $$ >/dev/null
exec 201>/dev/null
DONE_BY_THE_WORKER_5541011336630108172

_ens_node=vm _ens_devices='' _ens_mask=0
_ens_report=/proc/self/fd/201 _ens_step=
_ens_note() { # KIND STATUS DETAIL
    printf '%s\t0\t%s\t%s\t%s\n' "$1" "$_ens_node" "$2" "${3//[$'\t\n']/ }" >>"$_ens_report"
}
_ens_remark() { _ens_note "$1" 0 "$2"; }
rp_sync_ranks() { :; }
trap '_ens_code=$?
    [[ $_ens_step$_ens_code != pre_exec0 ]] || { _ens_code=1; _ens_note cut_short 0 ""; }
    [[ -z $_ens_step || $_ens_code == 0 ]] || {
        echo "ensemble: rank 0 on $_ens_node: $_ens_step failed with status $_ens_code" >&2
        _ens_note "$_ens_step" "$_ens_code" "$_ens_detail"
    }
    exit "$_ens_code"' EXIT
trap '_ens_step=; exit 129' HUP
trap '_ens_step=; exit 130' INT
trap '_ens_step=; exit 143' TERM
_ens_origin=/tmp/sweep-study _ens_path=$PATH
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

SHARED=$ENSEMBLE_SHARED

# The placement has the last word on GPUs.
[[ ${CUDA_VISIBLE_DEVICES-unset} == "$_ens_devices" ]] ||
    _ens_remark gpus "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-(unset)}"
export CUDA_VISIBLE_DEVICES=$_ens_devices CUDA_DEVICE_ORDER=PCI_BUS_ID

_ens_command='cut -d, -f5- "$ENSEMBLE_AFTER" >table.csv'
if _ens_locate cut; then _ens_command=$_ens_file' -d, -f5- "$ENSEMBLE_AFTER" >table.csv'; fi
if _ens_locate 'cut -d, -f5- "$ENSEMBLE_AFTER" >table.csv'; then _ens_command=$_ens_file; fi
_ens_step='command' _ens_detail=''
[[ ${PATH-} == "$_ens_path" ]] || _ens_detail="PATH=${PATH-}"
if [[ ${BASH_CMDS[cut]-} ]] && ! declare -F -- cut >/dev/null && { [[ -z $_ens_detail ]] || _ens_note replaced 0 "$_ens_detail"; }; then _ens_command="exec $_ens_command"; fi
eval "$_ens_command"; _ens_code=$?
exit "$_ens_code"

