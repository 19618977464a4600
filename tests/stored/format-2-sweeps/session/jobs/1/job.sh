#!/bin/bash

exec >>/tmp/sweep-study/sessions/stored-20261231-054907/pilot.log 2>&1
# The client learns of the end from this file, long before the batch system would tell it.
_ens_exit=/tmp/sweep-study/sessions/stored-20261231-054907/jobs/1/exit
set +aeuC; export -n SHELLOPTS BASHOPTS
_ens_end() { echo "$1" >|"$_ens_exit"; exit "$1"; }
trap '_ens_end $?' EXIT

# This is no login shell, and only some systems hand on the submitter's `module` function.
for _ens_init in "${MODULESHOME:-/dev/null}/init/bash" /etc/profile.d/{z00_lmod,lmod,modules}.sh; do
    type module &>/dev/null || { [[ -r $_ens_init ]] && . "$_ens_init"; }
done
export -f module ml _module_raw 2>/dev/null

# A profile may have set these again, and tasks must not see their passwords.
unset ENSEMBLE_RABBITMQ_URL ENSEMBLE_MONGODB_URL
cd -- /tmp/sweep-study/sessions/stored-20261231-054907 || _ens_end 1
# The pilot gets these signals too, and needs this shell to wait while it closes the journal.
trap : HUP INT TERM USR2 ALRM
${_ens_standby-} /bin/bash /tmp/sweep-study/sessions/stored-20261231-054907/start.sh pilot /tmp/sweep-study/sessions/stored-20261231-054907 1
_ens_end $?
