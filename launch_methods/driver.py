"""Lets a command that runs once start its task's ranks itself, as often as it likes: the task's *driver*.

The driver takes the place of the launcher in the launch script. It starts the ranks by running that script again.
"""


def entry(command: str, driver_variable: str, call_variable: str) -> str:
    """Returns the `pre_launch` entry that runs `command` as the driver, and ends the task with its status.

    `driver_variable` gives it the process id and the path of the launch script. That script goes on to the launcher
    where `call_variable` is set.
    """
    return "\n".join(
        [
            f"if [[ -z ${{{call_variable}-}} ]]; then",
            "    _ens_step=command _ens_pending='' _ens_detail=''",
            f'    {driver_variable}="$$ $0" {command}',
            "    _ens_check $?",
            # The driver has succeeded, so it has dealt with any rank's failure.
            r"""    [[ ! -s $_ens_report ]] || command -p sed -i '/^\(command\|exit\)\t/d' "$_ens_report" """.rstrip(),
            "    _ens_end",
            "fi",
        ]
    )
