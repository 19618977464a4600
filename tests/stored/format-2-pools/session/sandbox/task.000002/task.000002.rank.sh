#!/bin/bash
# Every rank of pipeline.0000/stage.0000/fit-50 runs this.
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null

# Which rank this is, and its place.
_ens_rank=0
IFS=, read -ra _ens_given <<<"${CUDA_VISIBLE_DEVICES-}"
_ens_local=$((_ens_rank % 1))
case $_ens_local in
    0) _ens_cpus=0,1 _ens_mask=0-1 _ens_gpus= _ens_devices= _ens_threads=1 ;;
esac
_ens_nodes=(node2)
_ens_node=${_ens_nodes[_ens_rank / 1]}

# Helpers.
_ens_report=/tmp/pools-study/sessions/stored-20261230-094609/sandbox/task.000002/task.000002.report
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
trap '_ens_code=$?; [[ -z $_ens_step ]] || _ens_left "$_ens_code"' EXIT
# A signal comes from whoever is ending the task, so it is no failure of this script's.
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
_ens_origin=/tmp/pools-study _ens_path=$PATH
_ens_locate() { # NAME; if that is a file here or beside the workflow, sets _ens_file to its path
    [[ $1 == */* ]] || ! type -- "$1" &>/dev/null || return 1
    for _ens_file in "$1" "$_ens_origin/$1"; do
        [[ -f $_ens_file ]] || continue
        [[ $_ens_file == /* || $_ens_file == ./* ]] || _ens_file=./$_ens_file
        printf -v _ens_file %q "$_ens_file"
        return 0
    done
    return 1
}
_ens_read_mask() {
    IFS= read -rd '' _ens_now </proc/self/status || :
    _ens_now=${_ens_now#*Cpus_allowed_list:$'\t'} _ens_now=${_ens_now%%$'\n'*}
}
_ens_pin() {
    _ens_read_mask
    local before=$_ens_now
    [[ $before != "$_ens_mask" ]] || return 0
    "$_ens_taskset" -cp "$_ens_mask" $$ &>/dev/null && _ens_read_mask
    [[ $_ens_now != "$_ens_mask" ]] || return 0
    [[ $_ens_now == "$before" ]] || "$_ens_taskset" -cp "$before" $$ &>/dev/null
    _ens_note unpinned 0 "planned CPUs $_ens_mask, open CPUs $before${_ens_no_taskset-}"
    return 1
}
# Found now, since pre_exec may change PATH.
hash taskset 2>/dev/null || _ens_no_taskset=', and no taskset on PATH'
_ens_taskset=${BASH_CMDS[taskset]-false}

# The environment.
export ENSEMBLE_TASK=pipeline.0000/stage.0000/fit-50
export ENSEMBLE_ATTEMPT=1
export RP_TASK_ID=task.000002
export RP_UNIT_ID=task.000002
export RP_TASK_NAME=task.000002,fit-50,stage.0000,None,pipeline.0000,None
export RP_UNIT_NAME=task.000002,fit-50,stage.0000,None,pipeline.0000,None
export ENSEMBLE_DEADLINE=1798624567
export ENSEMBLE_DEADLINE_FILE=/tmp/pools-study/sessions/stored-20261230-094609/jobs/3/deadline
export RP_SESSION_ID=stored-20261230-094609
export RP_PILOT_ID=pilot.0000
export RP_RESOURCE=generic.slurm
export ENSEMBLE_SESSION=/tmp/pools-study/sessions/stored-20261230-094609
export RP_SESSION_SANDBOX=/tmp/pools-study/sessions/stored-20261230-094609
export RP_RESOURCE_SANDBOX=/tmp/pools-study/sessions
export ENSEMBLE_AFTER=/tmp/pools-study/sessions/stored-20261230-094609/after/8ed6b5aea7b3341aecc9.csv
export RP_CORES_PER_RANK=1
export RP_GPUS_PER_RANK=0
export ENSEMBLE_RANKS=1
export RP_RANKS=1
export ENSEMBLE_SANDBOX=/tmp/pools-study/sessions/stored-20261230-094609/sandbox/task.000002
export RP_TASK_SANDBOX=/tmp/pools-study/sessions/stored-20261230-094609/sandbox/task.000002
export ENSEMBLE_SHARED=/tmp/pools-study/sessions/stored-20261230-094609/sandbox
export RP_PILOT_SANDBOX=/tmp/pools-study/sessions/stored-20261230-094609/sandbox
export RP_PILOT_STAGING=/tmp/pools-study/sessions/stored-20261230-094609/sandbox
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
_ens_command='test 50 = 50 -o -e seen || { touch seen; sleep 60; }'
if _ens_locate test; then _ens_command=$_ens_file' 50 = 50 -o -e seen || { touch seen; sleep 60; }'; fi
if _ens_locate 'test 50 = 50 -o -e seen || { touch seen; sleep 60; }'; then _ens_command=$_ens_file; fi
_ens_step='command' _ens_detail=''
[[ ${PATH-} == "$_ens_path" ]] || _ens_detail="PATH=${PATH-}"
eval "$_ens_command"; _ens_code=$?

((_ens_code == 0)) || _ens_failed "$_ens_code"
_ens_after
_ens_end
