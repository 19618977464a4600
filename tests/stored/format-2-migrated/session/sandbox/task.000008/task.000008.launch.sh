#!/bin/bash
# Starts broken/stage.0003/skipped. Run this, in a job with the same nodes, to start it again.
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null
cd -- /tmp/study/sessions/migrated/sandbox/task.000008 || exit
exec /bin/bash /tmp/study/sessions/migrated/sandbox/task.000008/task.000008.fork.sh
