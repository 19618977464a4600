"""Renders the wrapper: a bash script that every rank of a task runs, whichever launcher started it."""

from collections.abc import Sequence

from launch_methods import (
    barrier,
    checkpoint,
    command,
    environment,
    interception,
    mpich,
    options,
    placement,
    preemption,
    steps,
)
from launch_methods.base import LaunchMethod, LaunchRequest, Site
from launch_methods.rank_variables import name_of
from launch_methods.recipe import ForRank, Recipe
from launch_methods.shell import comment, export, indent, quote
from resource_configs.topology import Topology

_MARK = [
    "# Linux does not use this limit. By it the node's worker knows the rank's processes, even after `env -i`.",
    "[[ -z ${ENSEMBLE_MARK-} ]] ||",
    '    { ulimit -Sx "$ENSEMBLE_MARK" && ulimit -Hx $((0x7fffffffffffffff - $$)); } 2>/dev/null',
]
_OF_THE_RANK = [
    environment.export_line(rank="$_ens_rank", local_rank="$_ens_local"),
    environment.export_line(node="$_ens_node", cpus="$_ens_cpus", gpus="$_ens_gpus"),
    environment.export_line(threads="$_ens_threads"),
]
BIND_OPENMP = " ".join(
    ["export", *(f'{name}="${{{name}-{value}}}"' for name, value in environment.OPENMP_BINDING.items())]
)


def render(method: LaunchMethod, request: LaunchRequest, site: Site) -> str:
    """Returns the wrapper of one attempt at a task."""
    recipe = request.recipe
    once = prepared_once(method, request)
    is_watched = interception.is_wanted(recipe)
    post_exec = [
        *barrier.before_post_exec(request),
        *steps.entries("post_exec", recipe.post_exec, is_watched),
    ]
    ignores_term = preemption.ignores_term(recipe, site)
    commands = _by_group([command.lines(program, recipe.prefix, ignores_term) for program in recipe.programs])
    sections = [
        [
            "#!/bin/bash",
            comment(f"Every rank of {request.title} runs this."),
            options.RESET,
        ],
        [] if method.single_node else _MARK,
        method.rank_prelude(request, site),
        ["# Which rank this is, and its place.", *placement.table(method, request, site)],
        [
            "# Helpers.",
            *steps.frame(
                request.report,
                is_watched,
                [] if once else post_exec,
                barrier.at_exit(request),
                _abort(method, request, site),
            ),
            *([preemption.IGNORE_TERM] if ignores_term else []),
            *checkpoint.functions(recipe),
            *barrier.functions(request),
            *command.functions(site.origin),
            *placement.arrival(method, request, site),
        ],
        ["# The environment.", *_environment(method, request, site)],
        ["# What pre_exec left, when it ran once for the task.", f". {quote(request.file('env'))}"]
        if once
        else steps.entries("pre_exec", recipe.pre_exec, is_watched),
        _apply_placement(request, site),
        mpich.nic_policy(method, request.layout.runs, site),
        ["# The command.", *checkpoint.around(recipe, interception.around_command(recipe, commands))],
        steps.AFTER_COMMAND,
    ]
    return "\n\n".join("\n".join(section) for section in sections if section) + "\n"


def prepared_once(method: LaunchMethod, request: LaunchRequest) -> bool:
    """Returns whether the launch script runs `pre_exec` and `post_exec`. A lone process does so itself."""
    recipe = request.recipe
    alone = method.single_node and request.layout.size == 1
    entries = (*recipe.pre_exec, *recipe.post_exec)
    needs_ranks = any(isinstance(entry, ForRank) for entry in entries)
    return recipe.exec_scope == "task" and bool(entries) and not (alone or needs_ranks)


def writes_failure_file(method: LaunchMethod, request: LaunchRequest, site: Site) -> bool:
    """Returns whether a failed rank leaves a file, since the launcher may let the others wait for it."""
    ignores_launcher = preemption.ignores_term(request.recipe, site) and not method.single_node
    return (method.may_let_ranks_wait or ignores_launcher) and request.layout.size > 1


def _abort(method: LaunchMethod, request: LaunchRequest, site: Site) -> str:
    """Returns the shell text by which a failed rank gets the others ended, if any is needed."""
    write_file = f": >|{quote(request.rank_failed)}" if writes_failure_file(method, request, site) else ""
    return (
        f"{{ {write_file}; {method.abort}; }}" if write_file and method.abort else write_file or method.abort
    )


def _environment(method: LaunchMethod, request: LaunchRequest, site: Site) -> list[str]:
    recipe = request.recipe
    lines = [
        *steps.task_variables(request, site),
        *_OF_THE_RANK,
    ]
    if placement.is_distributed(request):
        lines += _for_torch(method, request, site)
    if recipe.openmp:
        lines.append(steps.UNBIND_OPENMP)
    if variable := environment.gpu_variable(request.recipe, site):
        lines += _select_gpus(variable, site.nodes[request.layout.runs[0].nodes[0]])
    if not any(run.gpus for run in request.layout.runs):
        lines += [export(name, value) for name, value in environment.without_gpus(variable).items()]
    lines += steps.enter_workdir(request) if request.workdir else [f'cd -- "${name_of("sandbox")}" || exit']
    lines += steps.exports(recipe.environment)
    if any(program.environment for program in recipe.programs):
        lines += _by_group([steps.exports(program.environment) for program in recipe.programs])
    return lines


def _for_torch(method: LaunchMethod, request: LaunchRequest, site: Site) -> list[str]:
    node = request.layout.runs[0].nodes[0]
    first = "127.0.0.1" if site.batch_system == "local" else site.addresses.get(node, node)
    is_unknown = method.picks_cores and len(site.nodes) > 1
    return [
        "# For torch.distributed. Programs give LOCAL_RANK to cuda.set_device, so it counts the GPUs in sight.",
        f"export RANK=$_ens_rank WORLD_SIZE=${name_of('ranks')} LOCAL_RANK=${{_ens_device-$_ens_local}}",
        "unset MASTER_ADDR" if is_unknown else f"export MASTER_ADDR={quote(first)}",
    ]


def _select_gpus(variable: str, node: Topology) -> list[str]:
    """Returns the lines that set the GPU variable, with whatever decides what its numbers mean."""
    order = environment.gpu_order(variable, node)
    line = " ".join(
        [f"export {variable}=$_ens_devices", *(f"{name}={value}" for name, value in order.items())]
    )
    rivals = environment.RIVAL_VARIABLES.get(variable)
    return [line, *([f"unset {' '.join(rivals)}"] if rivals else [])]


def restore_gpus(recipe: Recipe, site: Site, node: str) -> list[str]:
    """Returns the lines that undo what the task's own text has done to the GPU variable, and report that."""
    if (variable := environment.gpu_variable(recipe, site)) is None:
        return []
    return [
        "# The placement has the last word on GPUs.",
        f'[[ ${{{variable}-unset}} == "$_ens_devices" ]] ||',
        f'    _ens_remark gpus "{variable}=${{{variable}-(unset)}}"',
        *(
            f'[[ -z ${{{rival}+set}} ]] || _ens_remark gpus "{rival}=${rival}"'
            for rival in environment.RIVAL_VARIABLES.get(variable, ())
        ),
        *_select_gpus(variable, site.nodes[node]),
    ]


def _apply_placement(request: LaunchRequest, site: Site) -> list[str]:
    lines = restore_gpus(request.recipe, site, request.layout.runs[0].nodes[0])
    if site.settings.pin and request.recipe.openmp:
        lines += [
            "# Only in a pinned rank: unpinned, all ranks would bind their threads to the same CPUs.",
            "if _ens_pin; then",
            f"    {BIND_OPENMP}",
            "fi",
        ]
    elif site.settings.pin:
        lines.append("_ens_pin || :")
    return lines


def _by_group(branches: Sequence[Sequence[str]]) -> list[str]:
    if len(branches) == 1:
        return list(branches[0])
    lines = ["case $_ens_group in"]
    for group, branch in enumerate(branches):
        lines += [f"{group})", *indent([*branch, ";;"])]
    return [*lines, "esac"]
