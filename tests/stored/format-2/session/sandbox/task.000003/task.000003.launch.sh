#!/bin/bash
# Starts case-1.10/run/solver. Run this, in a job with the same nodes, to start it again.
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null
cd -- /tmp/study/sessions/stored-20261230-025550/sandbox/task.000003 || exit
exec /bin/bash /tmp/study/sessions/stored-20261230-025550/sandbox/task.000003/task.000003.fork.sh
