"""Puts a task's start together: the launcher's call, the wrapper, and the launch script around them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import wrap

from launch_methods import barrier, environment, interception, options, preemption, steps, wrapper
from launch_methods.base import BASH, LauncherCall, LaunchMethod, LaunchRequest, Site
from launch_methods.recipe import texts_of
from launch_methods.shell import comment, indent, join, quote

# Only what pre_exec changed is handed on, or it would overwrite what the launcher sets in each rank.
# Variables that are not exported go too: in old EnTK the command shared pre_exec's shell.
_HAND_ON = r"""declare -A _ens_before
_ens_names() {
    compgen -v | while IFS= read -r _ens_name; do
        case $_ens_name in
            _ | _ens_* | BASH* | DIRSTACK | EPOCH* | FUNCNAME | GROUPS | HISTCMD | LINENO) ;;
            OLDPWD | PIPESTATUS | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM) ;;
            *) echo "$_ens_name" ;;
        esac
    done
}
_ens_remember() {
    local IFS=$'\n'
    for _ens_name in $(_ens_names); do _ens_before[$_ens_name]=${!_ens_name-}; done
}
_ens_changes() (
    set +eu
    IFS=$' \t\n'
    for _ens_name in "${!_ens_before[@]}"; do
        declare -p "$_ens_name" &>/dev/null || echo "unset $_ens_name"
    done
    for _ens_name in $(_ens_names); do
        [[ ${_ens_before[$_ens_name]+set} && ${_ens_before[$_ens_name]} == "${!_ens_name}" ]] ||
            declare -p "$_ens_name"
    done
    for _ens_name in $(compgen -A function -X '_ens_*'); do declare -f "$_ens_name"; done
    declare -Fx
    printf 'cd -- %q || exit\numask %s\nulimit -Ss %s 2>/dev/null\n' "$PWD" "$(umask)" "$(ulimit -Ss)"
)"""


@dataclass(frozen=True)
class Launch:
    """Holds all that it takes to start a task: write `files`, then run `argv`."""

    argv: Sequence[str]
    files: Mapping[str, str]
    command: Sequence[str]
    """The launcher's own command line, which `argv` leads to."""


def render_launch(method: LaunchMethod, request: LaunchRequest, site: Site) -> Launch:
    """Returns the files and the command that start one attempt at a task."""
    if preemption.needs_guard(method, request, site):
        request = replace(request, is_guarded=True)
    call = method.call(request, site)
    files = {**call.files, request.file("rank.sh"): wrapper.render(method, request, site)}
    if request.is_guarded:
        files[request.file("guard.sh")] = preemption.guard(method, request)
    recipe = request.recipe
    if call.argv == request.rank_command and not (recipe.pre_launch or recipe.post_launch):
        return Launch(call.argv, files, call.argv)
    files[request.file("launch.sh")] = _script(method, request, site, call)
    return Launch((BASH, request.file("launch.sh")), files, call.argv)


def call_lines(call: LauncherCall) -> list[str]:
    """Returns shell lines that end with the launcher, and with its exit status."""
    lines = ["unset " + " \\\n    ".join(wrap(" ".join(call.unset), 100))] if call.unset else []
    lines += [f"export {name}={quote(value)}" for name, value in call.env.items()]
    return [*lines, *call.before, f"{call.runner} {join(call.argv)}"]


def _script(method: LaunchMethod, request: LaunchRequest, site: Site, call: LauncherCall) -> str:
    """Returns the launch script, which calls the launcher and runs the steps that are not run in each rank."""
    recipe = request.recipe
    once = wrapper.prepared_once(method, request)
    enter = f"cd -- {quote(request.sandbox)} || exit"
    launcher = call_lines(call) if enter in call.before else [enter, *call_lines(call)]
    launcher = [*barrier.before_launch(request), *launcher]
    lines = [
        "#!/bin/bash",
        comment(f"Starts {request.title}. Run this, in a job with the same nodes, to start it again."),
        options.RESET,
    ]
    if not (once or recipe.pre_launch or recipe.post_launch):
        return "\n".join([*lines, *launcher, ""])

    is_watched = interception.is_wanted(recipe)
    after = steps.entries("post_exec", recipe.post_exec if once else (), is_watched)
    if after and recipe.post_launch:
        after = steps.apart(after)
    after += steps.entries("post_launch", recipe.post_launch, is_watched)
    lines += [*steps.frame(request.report, is_watched, after), "", *steps.task_variables(request, site)]
    lines += steps.enter_workdir(request) if request.workdir else [enter]
    lines += steps.entries("pre_launch", recipe.pre_launch, is_watched)
    if once:
        lines += ["", *_prepare_once(request, site)]
        restore = (
            '{ for _ens_name in $(compgen -e); do unset "$_ens_name"; done; eval "$_ens_job"; } 2>/dev/null'
        )
        launcher = [
            "# The launcher gets the job's environment, not pre_exec's.",
            restore,
            *launcher,
        ]
    launcher = ["set +aefuC +o pipefail; unset IFS", *launcher]
    lines += ["", "_ens_step=", "(", *indent(launcher), ") || _ens_status=$?"]
    if once:
        lines.append(f"command -p rm -f -- {quote(request.file('env'))}")
    if after and wrapper.writes_failure_file(method, request, site):
        lines.append(f"((_ens_status == 0)) || command -p rm -f -- {quote(request.rank_failed)}")
    return "\n".join([*lines, "_ens_after", "_ens_end", ""])


def _prepare_once(request: LaunchRequest, site: Site) -> list[str]:
    """Returns the lines that run `pre_exec` once, and save what it has changed for the ranks."""
    first_slot = request.layout.runs[0].slots[0]
    return [
        _HAND_ON,
        *(barrier.ALONE if barrier.is_wanted(request.recipe) else []),
        "_ens_job=$(export -p)",
        environment.export_line(threads=str(environment.threads(request.recipe, first_slot))),
        *([steps.UNBIND_OPENMP] if request.recipe.openmp else []),
        *steps.exports(request.recipe.environment),
        "_ens_remember",
        *_watch_gpu_variable(request, site),
        *steps.entries("pre_exec", request.recipe.pre_exec, interception.is_wanted(request.recipe)),
        "# Private, and removed after the launch: pre_exec may have fetched a token.",
        f"(umask 077 && : >|{quote(request.file('env'))})",
        f"_ens_changes >|{quote(request.file('env'))}",
    ]


def _watch_gpu_variable(request: LaunchRequest, site: Site) -> list[str]:
    """Lets the ranks, which have other values than this script, learn what pre_exec does to the GPU variable."""
    if (variable := environment.gpu_variable(request.recipe, site)) is None:
        return []
    lines = [
        "# So that `unset` shows as a change. It is not exported, so pre_exec's programs do not see it.",
        f"[[ ${{{variable}+set}} ]] || {variable}='' _ens_before[{variable}]=''",
    ]
    if any(f"{variable}=" in text for text in texts_of(request.recipe.pre_exec)):
        lines.append(f"[[ -z ${variable} ]] || _ens_before[{variable}]='any value is a change'")
    return lines
