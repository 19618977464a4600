"""Renders the frame that the rank wrapper and the launch script share: steps that fail with a report."""

from collections.abc import Iterable, Sequence

from launch_methods import environment, interception, options
from launch_methods.base import LaunchRequest, Site
from launch_methods.rank_variables import name_of
from launch_methods.recipe import ForRank, Word
from launch_methods.report import FAILURE_MARK, OWN_PREFIX
from launch_methods.shell import export, indent, quote

# `_ens_detail` holds the entry, so that a failure can quote it and a syntax error stays inside `eval`.
# `_ens_remark` reads only the start of the report, or the last of 75,000 ranks would read the lines of all others.
_FUNCTIONS = r"""_ens_note() { # KIND STATUS DETAIL
    printf '%s\t%s\t%s\t%s\t%s\n' \
        "$1" "${_ens_rank-}" "${_ens_node-}" "$2" "${3//[$'\t\n']/ }" >>"$_ens_report"
}
_ens_remark() { # KIND DETAIL; unless another rank has made it
    local start=
    [[ ! -s $_ens_report ]] || IFS= read -rd '' -n 4096 start <"$_ens_report" || :
    [[ $'\n'$start == *$'\n'"$1"$'\t'* ]] || _ens_note "$1" 0 "$2"
}
_ens_failed() { # STATUS
    ((_ens_status)) || _ens_status=$1
    local who=${_ens_rank+rank $_ens_rank on $_ens_node: }
    echo "@PREFIX@$who${_ens_step/exit/command} @FAILED@ $1" >&2
    _ens_note "$_ens_step" "$1" "$_ens_detail"
}
_ens_check() { # STATUS; leaves if the step has failed
    (($1 == 0)) || { _ens_failed "$1"; _ens_end; }
}
_ens_left() { # STATUS; the user's text has called `exit`, or failed under `set -e`
    set +e
    [[ $_ens_step != command ]] || _ens_step='exit'
    if (($1)); then _ens_failed "$1"; elif [[ ${_ens_pending-} ]]; then _ens_cut_short; fi
    [[ $_ens_step != exit ]] || _ens_after
    _ens_end
}""".replace("@PREFIX@", OWN_PREFIX).replace("@FAILED@", FAILURE_MARK)
_ON_EXIT = """trap '_ens_code=$?; [[ -z $_ens_step ]] || _ens_left "$_ens_code"' EXIT"""
# Even a plain entry may call a function that the job has inherited.
_CUT_SHORT = "_ens_cut_short() { _ens_note cut_short 0 ''; _ens_failed 1; }"
# A signal comes from whoever is ending the task, so it is no failure of this script's.
ON_SIGNAL = """\
trap '_ens_step=; exit 129' HUP
trap '_ens_step=; exit 130' INT
trap '_ens_step=; exit 143' TERM"""
SET_SHARED = f"SHARED=${name_of('shared')}"
AFTER_COMMAND = ['((_ens_code == 0)) || _ens_failed "$_ens_code"', "_ens_after", "_ens_end"]
UNBIND_OPENMP = " ".join(["unset", *environment.OPENMP_BINDING])


def frame(
    report: str, is_watched: bool, after: Sequence[str], last: Sequence[str] = (), abort: str = ""
) -> list[str]:
    """Returns the functions and traps by which a script's steps write their failure to the file `report`.

    `is_watched` says whether `interception` is wanted.

    `after` are the lines that follow the command even if it failed; `_ens_after` runs them.

    `last` run as the script ends, whichever step it has come to.
    """
    end = [
        "_ens_step=",
        *([interception.RUN_USERS_TRAP] if is_watched else []),
        *last,
        *([f"((_ens_status == 0)) || {abort}"] if abort else []),
        'builtin exit "$_ens_status"',
    ]
    return [
        f"_ens_report={quote(report)}",
        "_ens_status=0 _ens_code=0 _ens_step='' _ens_detail=''",
        _FUNCTIONS,
        options.LEAVE_POSIX_MODE,
        "_ens_leave_posix_mode",
        *(interception.FUNCTIONS if is_watched else [_CUT_SHORT, _ON_EXIT]),
        ON_SIGNAL,
        *function("_ens_end", end),
        *(function("_ens_later_steps", after) if after else []),
        # An entry that says `return` leaves that function.
        *function("_ens_after", ["_ens_later_steps; _ens_check $?" if after else ":"]),
    ]


def function(name: str, body: Iterable[str]) -> list[str]:
    return [f"{name}() {{", *indent(body), "}"]


def entries(step: str, texts: Sequence[str | ForRank], is_watched: bool) -> list[str]:
    """Returns the lines that run the user's shell text, entry by entry, in the script's own shell."""

    is_before = step.startswith("pre_")
    rest = "the command" if is_before else "its later entries"
    lines = []
    for index, entry in enumerate(texts):
        is_needed_later = is_before or _share_a_rank(entry, texts[index + 1 :])
        pending = rest if is_needed_later else ""
        text = entry.text if isinstance(entry, ForRank) else entry
        line = f"_ens_step={step} _ens_pending={quote(pending)} _ens_detail={quote(text)}; "
        run = 'eval "$_ens_detail"; _ens_check $?'
        line += f"_ens_entries+=$_ens_detail; {run}; _ens_reclaim_exit" if is_watched else run
        lines.append(
            f"if ((_ens_rank == {entry.rank})); then {line}; fi" if isinstance(entry, ForRank) else line
        )
    if not lines:
        return []
    lines.append("_ens_pending=''")
    return [interception.WATCH, *lines, interception.UNWATCH] if is_watched else lines


def _share_a_rank(entry: str | ForRank, others: Sequence[str | ForRank]) -> bool:
    return any(
        isinstance(entry, str) or isinstance(other, str) or other.rank == entry.rank for other in others
    )


def exports(variables: Iterable[tuple[str, Word]]) -> list[str]:
    """Sets a task's `environment`, which is for its programs and is not to change how this shell works."""
    lines = []
    for name, value in variables:
        if name not in options.READ_ONLY_VARIABLES:
            lines.append(export(name, value))
        if name == "POSIXLY_CORRECT":
            lines.append("_ens_leave_posix_mode")
    return lines


def apart(lines: Sequence[str]) -> list[str]:
    """Wraps lines in a subshell, so that the script goes on if one of these steps fails."""
    return ["(", *indent([*interception.OWN_SHELL, *lines, "_ens_end"]), ") || _ens_status=$?"]


def task_variables(request: LaunchRequest, site: Site) -> list[str]:
    """Returns the lines that export what all ranks of a task have in common."""
    own = environment.variables(ranks=str(request.layout.size), sandbox=request.sandbox, shared=site.shared)
    variables = {**request.variables, **own}
    exports = [f"export {name}={quote(value)}" for name, value in variables.items()]
    return [
        *exports,
        *_local_scratch(site),
        "# shellcheck disable=SC2034  # For the task's own text.",
        SET_SHARED,
    ]


def enter_workdir(request: LaunchRequest) -> list[str]:
    """Returns the lines that go to the task's `workdir`. Each rank makes it, since it may be on the node's own disk."""
    directory = quote(request.workdir)
    return [f"[[ -d {directory} ]] || command -p mkdir -p -- {directory}", f"cd -- {directory} || exit"]


def _local_scratch(site: Site) -> list[str]:
    if not site.settings.local_scratch:
        return [environment.export_line(scratch="${TMPDIR:-/tmp}")]
    # Some sites mount the disk only for a job that has asked for it, and never on a launch node.
    return [
        export("_ens_scratch", site.settings.local_scratch),
        "[[ -d $_ens_scratch && -w $_ens_scratch ]] || _ens_scratch=${TMPDIR:-/tmp}",
        environment.export_line(scratch='"$_ens_scratch"'),
        "unset _ens_scratch",
    ]
