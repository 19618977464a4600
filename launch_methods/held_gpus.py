"""Renders the part of the wrapper that makes sure that a rank has been given the GPUs of its place."""

from launch_methods.base import LaunchMethod, Site
from resource_configs.topology import Topology

ORDINARY_STEP = "[0-9]{1,9}"
"""Matches the id of a step from srun. Newer releases of Slurm give a batch script's step one too, such as -5."""

# A step's GPUs depend on its options, on the site's plugins and on the release of Slurm, so each rank looks.
# Outside a step it has the batch script's; and where it came by ssh, Slurm says nothing.
_FIND_IN_STEP = (
    r"""_ens_find_gpus() { # NUMBERING PLANNED; renames the node's ids in _ens_devices as Slurm does here
    local IFS=, id k names='' held=${SLURM_JOB_GPUS-$2}
    [[ ! ${SLURM_STEP_ID-} =~ ^"""
    + ORDINARY_STEP
    + r"""$ ]] || held=${SLURM_STEP_GPUS-}
    local -A places=()
    for id in $held; do places[$id]=${#places[@]}; done
    for id in $_ens_devices; do
        k=${places[$id]-}
        [[ $k ]] || _ens_no_gpu "it is to have GPU $id, and Slurm has given it ${held:-none}"
        case $1 in
            step) id=$k ;;
            launcher) id=${_ens_given[k]:--1} ;;
        esac
        names+=${names:+,}$id
    done
    _ens_devices=$names
}"""
)
_FAIL = r"""_ens_no_gpu() { # WHY
    _ens_step=no_gpu _ens_detail=$1
    _ens_check 1
}"""
_CHECK_LIST = r"""[[ ,$_ens_devices != *,-1* && $_ens_devices != NoDevFiles* ]] ||
    _ens_no_gpu "the launcher's list of its GPUs is '${_ens_given[*]}'"
"""


def are_looked_up(method: LaunchMethod, site: Site) -> bool:
    """Returns whether ranks learn from Slurm which GPUs they hold."""
    return method.started_by_slurm and site.step_lists_gpus


def lines(method: LaunchMethod, site: Site, numbering: str, node: Topology) -> list[str]:
    """Returns the lines that end a rank which lacks a GPU of `_ens_devices`, before any text of the user's runs."""
    planned = ",".join(str(gpu.id) for gpu in node.gpus)
    checks = [_FIND_IN_STEP, f"_ens_find_gpus {numbering} {planned}"] if are_looked_up(method, site) else []
    if numbering == "launcher":
        checks.append(_CHECK_LIST.rstrip())
    return [_FAIL, *checks] if checks else []
