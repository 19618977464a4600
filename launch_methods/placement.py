"""Renders the part of the wrapper that tells a rank which rank it is, and which CPUs and GPUs are its own."""

from collections.abc import Sequence
from itertools import groupby

from launch_methods import environment, held_gpus
from launch_methods.base import LaunchMethod, LaunchRequest, RankGrant, Site
from launch_methods.layout import NodeRun, Slot
from launch_methods.shell import indent, join
from resource_configs.idlist import format_ids
from resource_configs.topology import GpuNumbering

# Cutting the start off with `#*Cpus` would take quadratic time, a third as much as the start of bash.
READ_MASK = r"""_ens_read_mask() {
    IFS= read -rd '' _ens_now </proc/self/status || :
    local start=${_ens_now%Cpus_allowed_list:*}$'Cpus_allowed_list:\t'
    _ens_now=${_ens_now:${#start}} _ens_now=${_ens_now%%$'\n'*}
}"""

# The kernel grants any part of a mask without complaint, so the result has to be read back.
# `_ens_path` is the PATH from before pre_exec.
PIN = r"""_ens_pin() {
    _ens_read_mask
    local before=$_ens_now lack=
    [[ $before != "$_ens_mask" ]] || return 0
    PATH=$_ens_path command taskset -cp "$_ens_mask" $$ &>/dev/null && _ens_read_mask
    [[ $_ens_now != "$_ens_mask" ]] || return 0
    [[ $_ens_now == "$before" ]] || PATH=$_ens_path command taskset -cp "$before" $$ &>/dev/null
    PATH=$_ens_path type -P taskset >/dev/null || lack=', and no taskset on PATH'
    _ens_note unpinned 0 "planned CPUs $_ens_mask, open CPUs $before$lack"
    return 1
}"""

_CHECK_NODE = r"""read -r _ens_host </proc/sys/kernel/hostname
[[ ${_ens_host%%.*} == "${_ens_node%%.*}" || ${SLURMD_NODENAME-} == "$_ens_node" ]] ||
    _ens_note misplaced 0 "$_ens_host"
"""

# Takes the rank's part of the CPUs that the launcher has opened to it.
# Subscripts of a sparse array come back sorted, which spares a call of `sort` in every rank.
_ADOPT = r"""_ens_adopt() { # CPU...; the node's usable CPUs, core by core
    local IFS=, range cpu place first last open=() usable=() mine=()
    _ens_read_mask
    for range in $_ens_now; do
        for ((cpu = ${range%-*}; cpu <= ${range#*-}; cpu++)); do open[cpu]=1; done
    done
    for cpu; do [[ -z ${open[cpu]-} ]] || usable+=("$cpu"); done
    for place in $_ens_places; do
        [[ ${usable[place]-} ]] || { mine=(); break; }
        mine[usable[place]]=1
    done
    # The launcher has given fewer usable CPUs than were counted: the rank keeps all that it has.
    ((${#mine[@]})) || for cpu in "${!open[@]}"; do mine[cpu]=1; done
    _ens_cpus="${!mine[*]}" _ens_mask=
    for cpu in "${!mine[@]}"; do
        [[ ${last-} == $((cpu - 1)) ]] || first=$cpu
        last=$cpu range=$first-$cpu
        [[ ${mine[cpu + 1]-} ]] || _ens_mask+=${_ens_mask:+,}${range#"$cpu-"}
    done
}
read -r _ens_node </proc/sys/kernel/hostname
_ens_node=${_ens_node%%.*}"""


def is_distributed(request: LaunchRequest) -> bool:
    return "MASTER_PORT" in request.variables


def table(method: LaunchMethod, request: LaunchRequest, site: Site) -> list[str]:
    """Returns the lines that look the rank up in the layout."""
    layout = request.layout
    lines = [
        "_ens_rank=0"
        if layout.size == 1
        else f'_ens_rank=${{{method.rank_variable}:?"is not set: run {request.uid}.launch.sh"}}'
    ]
    if _numbering(method, site) == "launcher":
        given = site.settings.gpu_variable or environment.DEFAULT_GPU_VARIABLE
        lines += _read_list("_ens_given", f"${{{given}-}}", request, site)
        if method.picks_cores:
            ids = (
                f"${{{method.gpu_ids_variable}:-${{{given}-}}}}"
                if method.gpu_ids_variable
                else f"${{{given}-}}"
            )
            lines += _read_list("_ens_ids", ids, request, site)
    first = 0
    for run in _alike(method, site, layout.runs):
        grants = method.grants(request, site, run)
        slots = [
            f"{local}) {_slot(method, request, site, run, slot, grant)} ;;"
            for local, (slot, grant) in enumerate(zip(run.slots, grants, strict=True))
        ]
        offset = f"(_ens_rank - {first})" if first else "_ens_rank"
        body = [f"_ens_local=$(({offset} % {len(slots)}))", "case $_ens_local in", *indent(slots), "esac"]
        if not method.picks_cores:
            body += [f"_ens_nodes=({join(run.nodes)})", f"_ens_node=${{_ens_nodes[{offset} / {len(slots)}]}}"]
        if run.size < layout.size:
            body = [
                f"if (({first} <= _ens_rank && _ens_rank < {first + run.size})); then",
                *indent(body),
                "fi",
            ]
        lines += body
        first += run.size
    return lines


def arrival(method: LaunchMethod, request: LaunchRequest, site: Site) -> list[str]:
    """Returns the lines that define `_ens_pin`, and compare the plan with where the launcher has put the rank."""
    pin = site.settings.pin
    lines = []
    if pin or method.picks_cores:
        lines.append(READ_MASK)
    if pin:
        lines.append(PIN)
    with_gpus = [site.nodes[run.nodes[0]] for run in request.layout.runs if run.gpus]
    if with_gpus and environment.gpu_variable(request.recipe, site):
        lines += held_gpus.lines(method, site, _numbering(method, site), with_gpus[0])
    if not method.picks_cores:
        if len(site.nodes) > 1:
            lines.append(_CHECK_NODE.rstrip())
        return lines
    usable = site.nodes[request.layout.runs[0].nodes[0]].usable_cpus if pin else ()
    return [
        *lines,
        "# The launcher has picked the node, cores and GPUs; the table above only divides them.",
        _ADOPT,
        f"_ens_local=${{{method.local_rank_variable}-$_ens_local}}",
        " ".join(["_ens_adopt", *map(str, usable)]),
        '_ens_note placed 0 "cpus=$_ens_mask gpus=$_ens_gpus"',
    ]


def _read_list(array: str, text: str, request: LaunchRequest, site: Site) -> list[str]:
    """Reads a launcher's list of GPUs. Where it gives none at all, they are counted from 0."""
    most = max(len(site.nodes[run.nodes[0]].gpus) for run in request.layout.runs)
    counted = [f"((${{#{array}[@]}})) || {array}=({{0..{most - 1}}})"] if most else []
    return [f'IFS=, read -ra {array} <<<"{text}"', *counted]


def _numbering(method: LaunchMethod, site: Site) -> GpuNumbering:
    return "launcher" if method.picks_cores else site.settings.gpu_numbering


def _alike(method: LaunchMethod, site: Site, runs: Sequence[NodeRun]) -> list[NodeRun]:
    """Splits runs where the same GPU would have another number on the next node."""
    if _numbering(method, site) == "node":
        return list(runs)
    return [
        NodeRun(tuple(nodes), run.slots)
        for run in runs
        for _, nodes in groupby(run.nodes, key=lambda node: site.nodes[node].gpus)
    ]


def _slot(
    method: LaunchMethod, request: LaunchRequest, site: Site, run: NodeRun, slot: Slot, grant: RankGrant
) -> str:
    """Returns the assignments that give one rank its CPUs, its GPUs and its threads."""
    visible = slot.gpus
    level_zero = site.settings.gpu_variable == environment.LEVEL_ZERO_VARIABLE
    # The MPICH for Intel's GPUs needs a device in all ranks if any uses one.
    if request.recipe.gpu_visibility == "node" or (level_zero and not visible):
        visible = tuple(gpu for gpu in run.gpus if gpu in grant.gpus)
    numbering = _numbering(method, site)
    if numbering == "node" or held_gpus.are_looked_up(method, site):
        devices = _commas(visible)
    elif numbering == "step":
        devices = _commas([grant.gpus.index(gpu) for gpu in visible])
    else:
        devices = _entries("_ens_given", grant, visible)
    if level_zero and not visible:
        devices = environment.NO_LEVEL_ZERO_DEVICE
    if method.picks_cores:
        places = _commas([grant.cpus.index(cpu) for cpu in slot.cpus])
        values = {"places": places, "gpus": _entries("_ens_ids", grant, slot.gpus)}
    else:
        values = {"cpus": _commas(slot.cpus), "mask": format_ids(slot.cpus), "gpus": _commas(slot.gpus)}
    values |= {"devices": devices, "threads": str(environment.threads(request.recipe, slot))}
    if slot.gpus and is_distributed(request):
        if request.recipe.gpu_visibility != "unmanaged":
            values["device"] = str(visible.index(slot.gpus[0]))
        else:
            values["device"] = str(slot.gpus[0] if numbering == "node" else grant.gpus.index(slot.gpus[0]))
    if len(request.recipe.programs) > 1:
        values["group"] = str(slot.group)
    return " ".join(f"_ens_{name}={value}" for name, value in values.items())


def _entries(array: str, grant: RankGrant, gpus: Sequence[int]) -> str:
    """Returns shell text that looks these GPUs up in `array`.

    The k-th GPU of a grant is the k-th entry of the launcher's list, and -1 where that is too short.
    """
    return ",".join(f"${{{array}[{k}]:--1}}" for k in map(grant.gpus.index, gpus))


def _commas(ids: Sequence[int]) -> str:
    return ",".join(map(str, ids))
