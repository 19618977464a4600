#!/bin/bash

exec >>/tmp/study/sessions/stored-20261225-104055/pilot.log 2>&1
# The client learns of the end from this file, long before the batch system would tell it.
_ens_exit=/tmp/study/sessions/stored-20261225-104055/epochs/2/exit
trap 'echo $? >|"$_ens_exit"' EXIT

# This is no login shell, and only some systems hand on the submitter's `module` function.
for _ens_init in "${MODULESHOME:-/dev/null}/init/bash" /etc/profile.d/{z00_lmod,lmod,modules}.sh; do
    type module &>/dev/null || { [[ -r $_ens_init ]] && . "$_ens_init"; }
done
export -f module ml _module_raw 2>/dev/null

# A profile may have set these again, and tasks must not see their passwords.
unset ENSEMBLE_RABBITMQ_URL ENSEMBLE_MONGODB_URL
cd -- /tmp/study/sessions/stored-20261225-104055 || exit
# The pilot gets these signals too, and needs this shell to wait while it closes the journal.
trap : INT TERM USR2 ALRM
/tmp/venv/bin/python -I -S /tmp/study/sessions/stored-20261225-104055/ensemble.pyz pilot /tmp/study/sessions/stored-20261225-104055 2
