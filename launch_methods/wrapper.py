"""The one wrapper: a bash script that every rank of a task runs, whichever launcher started it."""

import re
from collections.abc import Sequence
from itertools import groupby

from launch_methods import steps
from launch_methods.base import LaunchMethod, Request, Site
from launch_methods.layout import Run, Slot
from launch_methods.recipe import Program
from launch_methods.shell import argument, comment, export, indent, join, quote
from resource_configs.idlist import format_ids

DEFAULT_GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
# AMD's runtime applies these on top of its own variable, to the devices that are left.
_RIVAL_VARIABLES = {"ROCR_VISIBLE_DEVICES": "CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL"}
_FIRST_WORD = re.compile(r"""(?:\w+=[^\s'"\\$`]*\s+)*([\w./+-]+)(?=\s|$)""")

# The kernel grants any part of a mask without complaint, so the result has to be read back.
_PIN = r"""_ens_read_mask() {
    IFS= read -rd '' _ens_now </proc/self/status || :
    _ens_now=${_ens_now#*Cpus_allowed_list:$'\t'} _ens_now=${_ens_now%%$'\n'*}
}
_ens_pin() {
    _ens_read_mask
    local before=$_ens_now
    [[ $before != "$_ens_mask" ]] || return 0
    "$_ens_taskset" -cp "$_ens_mask" $$ &>/dev/null && _ens_read_mask
    [[ $_ens_now != "$_ens_mask" ]] || return 0
    [[ $_ens_now == "$before" ]] || "$_ens_taskset" -cp "$before" $$ &>/dev/null
    _ens_note unpinned 0 "planned CPUs $_ens_mask, open CPUs $before${_ens_no_taskset-}"
    return 1
}
# Found now, since pre_exec may change PATH.
hash taskset 2>/dev/null || _ens_no_taskset=', and no taskset on PATH'
_ens_taskset=${BASH_CMDS[taskset]-false} _ens_path=$PATH"""

_LOCATE = r"""_ens_locate() { # TEXT; if it names a file here or beside the workflow, uses that as a path
    local path
    [[ $1 == */* ]] || ! type -- "$1" &>/dev/null || return 0
    for path in "$1" "$_ens_origin/$1"; do
        [[ -f $path ]] || continue
        [[ $path == */* ]] || path=./$path
        printf -v path %q "$path"
        _ens_command=${_ens_command::$2}$path${_ens_command:$2+${#1}}
        return 0
    done
    return 1
}"""

_CHECK_NODE = r"""read -r _ens_host </proc/sys/kernel/hostname
[[ ${_ens_host%%.*} == "${_ens_node%%.*}" || ${SLURMD_NODENAME-} == "$_ens_node" ]] ||
    _ens_note misplaced 0 "$_ens_host"
"""


def render(method: LaunchMethod, request: Request, site: Site) -> str:
    recipe = request.recipe
    once = prepared_once(method, request)
    post_exec = [] if once else steps.entries("post_exec", recipe.post_exec)
    sections = [
        [
            "#!/bin/bash",
            comment(f"Every rank of {request.variables.get('ENSEMBLE_TASK', request.uid)} runs this."),
        ],
        ["# Which rank this is, and its place.", *_placement(method, request, site)],
        ["# Helpers.", *steps.frame(request, post_exec, method.abort), *_helpers(site)],
        ["# The environment.", *_environment(request, site)],
        ["# What pre_exec left, when it ran once for the task.", f". {quote(request.file('env'))}"]
        if once
        else steps.entries("pre_exec", recipe.pre_exec),
        _apply_placement(request, site),
        ["# The command.", *_by_group([_command(program) for program in recipe.programs])],
        ['((_ens_code == 0)) || _ens_failed "$_ens_code"', "_ens_after", "_ens_end"],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section) + "\n"


def prepared_once(method: LaunchMethod, request: Request) -> bool:
    """Whether the launch script runs `pre_exec` and `post_exec`. For a lone process it makes no difference."""
    recipe = request.recipe
    alone = method.single_node and request.layout.size == 1
    return recipe.exec_scope == "task" and bool(recipe.pre_exec or recipe.post_exec) and not alone


def threads(request: Request, slot: Slot) -> int:
    return request.recipe.programs[slot.group].threads or len(slot.cpus)


def _gpu_variable(request: Request, site: Site) -> str | None:
    if request.recipe.gpu_visibility == "unmanaged":
        return None
    return site.settings.gpu_variable or DEFAULT_GPU_VARIABLE


def _placement(method: LaunchMethod, request: Request, site: Site) -> list[str]:
    layout = request.layout
    variable = method.rank_variable
    lines = [
        "_ens_rank=0"
        if layout.size == 1
        else f'_ens_rank=${{{variable}:?"is not set: start this through {request.uid}.launch.sh"}}'
    ]
    if site.settings.gpu_numbering == "launcher" and (gpu_variable := _gpu_variable(request, site)):
        lines.append(f'IFS=, read -ra _ens_given <<<"${{{gpu_variable}-}}"')
    first = 0
    for run in _alike(method, layout.runs, site):
        step_gpus = method.step_gpus(run, site.nodes[run.nodes[0]])
        slots = [f"{i}) {_slot(request, site, run, slot, step_gpus)} ;;" for i, slot in enumerate(run.slots)]
        offset = f"(_ens_rank - {first})" if first else "_ens_rank"
        body = [
            f"_ens_nodes=({join(run.nodes)})",
            f"_ens_node=${{_ens_nodes[{offset} / {len(slots)}]}} _ens_local=$(({offset} % {len(slots)}))",
            "case $_ens_local in",
            *indent(slots),
            "esac",
        ]
        if run.size == layout.size:
            lines += body
        else:
            lines += [
                f"if (({first} <= _ens_rank && _ens_rank < {first + run.size})); then",
                *indent(body),
                "fi",
            ]
        first += run.size
    return lines


def _alike(method: LaunchMethod, runs: Sequence[Run], site: Site) -> list[Run]:
    """Splits runs where the same GPU would have another number on the next node."""
    if site.settings.gpu_numbering == "node":
        return list(runs)
    alike: list[Run] = []
    for run in runs:
        for _, nodes in groupby(run.nodes, key=lambda node: method.step_gpus(run, site.nodes[node])):  # noqa: B023
            alike.append(Run(tuple(nodes), run.slots))
    return alike


def _slot(request: Request, site: Site, run: Run, slot: Slot, step_gpus: Sequence[int]) -> str:
    visible = run.gpus if request.recipe.gpu_visibility == "node" else slot.gpus
    if site.settings.gpu_numbering == "node":
        devices = [str(gpu) for gpu in visible]
    elif site.settings.gpu_numbering == "step":
        devices = [str(step_gpus.index(gpu)) for gpu in visible]
    else:
        devices = [f"${{_ens_given[{k}]:-{k}}}" for k in map(step_gpus.index, visible)]
    values = {
        "cpus": ",".join(map(str, slot.cpus)),
        "mask": format_ids(slot.cpus),
        "threads": threads(request, slot),
        "gpus": ",".join(map(str, slot.gpus)),
        "devices": ",".join(devices),
    }
    if len(request.recipe.programs) > 1:
        values["group"] = slot.group
    return " ".join(f"_ens_{name}={value}" for name, value in values.items())


def _helpers(site: Site) -> list[str]:
    return [
        f"_ens_origin={quote(site.origin)}",
        _LOCATE,
        _PIN if site.settings.pin else "_ens_path=$PATH",
        *([_CHECK_NODE.rstrip()] if len(site.nodes) > 1 else []),
    ]


def _environment(request: Request, site: Site) -> list[str]:
    recipe = request.recipe
    lines = [
        *steps.task_variables(request, site),
        "export ENSEMBLE_RANK=$_ens_rank RP_RANK=$_ens_rank ENSEMBLE_LOCAL_RANK=$_ens_local",
        "export ENSEMBLE_NODE=$_ens_node ENSEMBLE_CPUS=$_ens_cpus ENSEMBLE_GPUS=$_ens_gpus",
        "export OMP_NUM_THREADS=$_ens_threads",
    ]
    if recipe.openmp:
        lines.append("unset OMP_PLACES OMP_PROC_BIND")
    if variable := _gpu_variable(request, site):
        lines.append(f"export {variable}=$_ens_devices")
        if variable == DEFAULT_GPU_VARIABLE:
            # Node-level ids follow the PCI bus; CUDA's own order is fastest first.
            lines.append("export CUDA_DEVICE_ORDER=PCI_BUS_ID")
    lines.append('cd -- "$ENSEMBLE_SANDBOX" || exit')
    lines += [export(name, value) for name, value in recipe.environment]
    if any(program.environment for program in recipe.programs):
        lines += _by_group([[export(*pair) for pair in program.environment] for program in recipe.programs])
    return lines


def _apply_placement(request: Request, site: Site) -> list[str]:
    lines = []
    if variable := _gpu_variable(request, site):
        lines += [
            "# The placement has the last word on GPUs. One rank's remark is enough.",
            f'[[ ${{{variable}-unset}} == "$_ens_devices" || -s $_ens_report ]] ||',
            f'    _ens_note gpus 0 "{variable}=${{{variable}-(unset)}}"',
            f"export {variable}=$_ens_devices",
            *([f"unset {_RIVAL_VARIABLES[variable]}"] if variable in _RIVAL_VARIABLES else []),
        ]
    if site.settings.pin and request.recipe.openmp:
        lines += [
            "# Only in a pinned rank: unpinned, all ranks would bind their threads to the same CPUs.",
            "if _ens_pin; then",
            '    export OMP_PLACES="${OMP_PLACES-threads}" OMP_PROC_BIND="${OMP_PROC_BIND-spread}"',
            "fi",
        ]
    elif site.settings.pin:
        lines.append("_ens_pin || :")
    return lines


def _command(program: Program) -> list[str]:
    text = program.executable.strip()
    locate = ['_ens_locate "$_ens_command" 0']
    if (word := _FIRST_WORD.match(text)) and word[1] != text:
        locate.append(f"_ens_locate {word[1]} {word.start(1)}")
    arguments = "".join(" " + argument(word) for word in program.arguments)
    run = 'eval "$_ens_command"' + (_in_eval(arguments) if arguments else "")
    # `exec` would replace the wrapper, and nothing would be left to report a failure or run post_exec.
    if re.search(r"\bexec\b", text):
        run = f"({run})"
    return [
        f"_ens_command={quote(text)}",
        " || ".join([*locate, ":"]),
        '_ens_step=command _ens_detail=""',
        '[[ ${PATH-} == "$_ens_path" ]] || _ens_detail="PATH=${PATH-}"',
        f"{run}; _ens_code=$?",
    ]


def _in_eval(source: str) -> str:
    if "'" in source and not re.search(r'["$`\\!]', source):
        return f'"{source}"'
    return quote(source)


def _by_group(branches: Sequence[Sequence[str]]) -> list[str]:
    if len(branches) == 1:
        return list(branches[0])
    lines = ["case $_ens_group in"]
    for group, branch in enumerate(branches):
        lines += [f"{group})", *indent([*branch, ";;"])]
    return [*lines, "esac"]
