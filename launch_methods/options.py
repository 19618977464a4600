"""Puts bash's options back to their defaults, whatever the environment or the file in `BASH_ENV` has set."""

# xtrace stays unless it is inherited, so that `bash -x SCRIPT` still traces. The braces keep it from tracing these.
# An inherited CDPATH could take `cd out` to another directory than the sandbox's.
RESET = """\
{
    ! compgen -e SHELLOPTS || set +vx
    set +aefkmtuCEHPT +o pipefail +o history
    shopt -u cdable_vars dotglob execfail extdebug failglob globstar lastpipe
    shopt -u nocaseglob nocasematch nullglob xpg_echo inherit_errexit
    export -n SHELLOPTS BASHOPTS
    unset CDPATH
} &>/dev/null"""

READ_ONLY_VARIABLES = frozenset({"SHELLOPTS", "BASHOPTS"})
"""Bash refuses to assign these, and in POSIX mode it exits over the attempt."""

# In POSIX mode `source env.sh` does not look in the current directory, and no function can stand in for `trap`.
# Leaving the mode unsets the variable, which is meant for the user's programs too, and an assignment enters the
# mode again. Only `getopts` assigns without that, and only one character.
LEAVE_POSIX_MODE = """\
_ens_leave_posix_mode() {
    [[ -o posix ]] || return 0
    local OPTIND=1 letter=${POSIXLY_CORRECT:-y} is_exported=
    ! compgen -e POSIXLY_CORRECT >/dev/null || is_exported=1
    set +o posix
    shopt -u inherit_errexit 2>/dev/null || :
    [[ -z $is_exported ]] || { getopts "${letter::1}" POSIXLY_CORRECT "-${letter::1}"; export POSIXLY_CORRECT; }
}"""
