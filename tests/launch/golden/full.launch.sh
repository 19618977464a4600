#!/bin/bash
# Starts melt/run/md. Run this, in a job with the same nodes, to start it again.
_ens_report=/run/task.0/task.0.report
_ens_status=0 _ens_code=0 _ens_step='' _ens_detail=''
_ens_note() { # KIND STATUS DETAIL
    printf '%s\t%s\t%s\t%s\t%s\n' \
        "$1" "${_ens_rank-}" "${_ens_node-}" "$2" "${3//[$'\t\n']/ }" >>"$_ens_report"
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
    (($1 == 0)) || _ens_failed "$1"
    [[ $_ens_step != exit ]] || _ens_after
    _ens_end
}
trap '_ens_code=$?; [[ -z $_ens_step ]] || _ens_left "$_ens_code"' EXIT
# A signal comes from whoever is ending the task, so it is no failure of this script's.
trap '_ens_step=; exit 129' HUP
trap '_ens_step=; exit 130' INT
trap '_ens_step=; exit 143' TERM
_ens_end() {
    _ens_step=
    exit "$_ens_status"
}
_ens_after() {
    (
        trap '_ens_code=$?; [[ -z $_ens_step ]] || _ens_left "$_ens_code"' EXIT
        _ens_step=post_exec _ens_detail='rm -f scratch'; eval "$_ens_detail"; _ens_check $?
        _ens_end
    ) || _ens_status=$?
    _ens_step=post_launch _ens_detail=date; eval "$_ens_detail"; _ens_check $?
}

export ENSEMBLE_TASK=melt/run/md
export ENSEMBLE_RANKS=6
export ENSEMBLE_SANDBOX=/run/task.0
export ENSEMBLE_SHARED=/run
export RP_RANKS=$ENSEMBLE_RANKS
export NODE_LFS_PATH=${TMPDIR:-/tmp} RP_TMP=${TMPDIR:-/tmp}
# shellcheck disable=SC2034  # For the task's own text.
SHARED=$ENSEMBLE_SHARED
cd -- /run/task.0 || exit
_ens_step=pre_launch _ens_detail=date; eval "$_ens_detail"; _ens_check $?

declare -A _ens_before
_ens_names() {
    compgen -v | while read -r _ens_name; do
        case $_ens_name in
            _ | _ens_* | BASH* | DIRSTACK | EPOCH* | FUNCNAME | GROUPS | HISTCMD | LINENO) ;;
            OLDPWD | PIPESTATUS | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM) ;;
            *) echo "$_ens_name" ;;
        esac
    done
}
_ens_remember() {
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
_ens_step=pre_exec _ens_detail='module load md'; eval "$_ens_detail"; _ens_check $?
# Private, and removed after the launch: pre_exec may have fetched a token.
(umask 077 && : >|/run/task.0/task.0.env)
_ens_changes >|/run/task.0/task.0.env

_ens_step=
(
    # The launcher gets the job's environment, not pre_exec's.
    set +eu; unset IFS
    { for _ens_name in $(compgen -e); do unset "$_ens_name"; done; eval "$_ens_job"; } 2>/dev/null
    cd -- /run/task.0 || exit
    exec mpiexec -n 6 --ppn 3 --hostfile /run/task.0/task.0.hosts --cpu-bind none /bin/bash /run/task.0/task.0.rank.sh
) || _ens_status=$?
command -p rm -f -- /run/task.0/task.0.env
((_ens_status == 0)) || command -p rm -f -- /run/task.0/task.0.report.failed
_ens_after
_ens_end
