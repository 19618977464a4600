#!/bin/bash
# Starts the ranks, and ends with the first that fails. On TERM, they get their time to end.
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null
trap 'wait; exit 143' TERM
for ((rank = 0; rank < 2; rank++)); do
    ENSEMBLE_FORK_RANK=$rank /bin/bash /tmp/study/sessions/stored-20261230-025550/sandbox/task.000003/task.000003.rank.sh &
done
for ((rank = 0; rank < 2; rank++)); do
    wait -n || exit
done
