"""What a task's own text, and its environment, may do to the shells that run it."""

import os
from pathlib import Path

import pytest

from launch_methods.layout import Slot
from launch_methods.recipe import ForRank
from launch_methods.registry import FORK
from launch_methods.shell import join
from tests.support.launch_harness import HERE, Task, layout, node, recipe, run_here, run_lone_rank, site

BEFORE_THE_COMMAND = pytest.mark.parametrize(
    ("step", "scope", "ranks"),
    [("pre_exec", "rank", 1), ("pre_exec", "rank", 2), ("pre_exec", "task", 2), ("pre_launch", "rank", 2)],
)
SCOPES = pytest.mark.parametrize("scope", ["rank", "task"])


@pytest.fixture
def run(tmp_path):
    def run(what, ranks=1, env=None, **settings):
        where = site(tmp_path, {HERE: node()}, **settings)
        if ranks == 1 and not (what.pre_launch or what.post_launch):
            return run_lone_rank(where, what, Slot((0,)), **(env or {}))
        task = Task(FORK, where, what, layout(**{HERE: ranks}))
        Path(task.request.report).unlink(missing_ok=True)
        # Only the task's shells get the variables, and not the one that starts them.
        variables = " ".join(f"{name}='{value}'" for name, value in (env or {}).items())
        command = join(task.launch.argv)
        run_here(task.line.replace(command, f"env {variables} {command}", 1))
        return task.outcome()

    return run


def sourced(text, name="env.sh"):
    Path(name).write_text(text + "\n")
    return f"source {Path(name).resolve()}"


ENDINGS = [
    "exit 0",
    "exit",
    "builtin exit 0",
    "stop() { exit 0; }; stop",
    "eval 'exit 0'",
    "trap 'echo cleaned >&2' EXIT; exit 0",
    "trap - EXIT; exit 0",
    "builtin trap '' 0; exit 0",
    "trap 'exit 0' EXIT; exit 0",
    "set -o posix; trap : EXIT; exit 0",
    "trap 'exit 0' ERR; false",
    "exec true",
    "exec bash -l",
    "A=1 command exec /bin/true >/dev/null",
    'set -- true; exec "$@"',
    "set -n",
    "set -t",
]


@BEFORE_THE_COMMAND
def test_a_sourced_file_that_ends_the_shell_fails_its_step(run, step, scope, ranks):
    for ending in ENDINGS:
        # The entry's own `exit` is not the one that is reached.
        entry = sourced(f"export A=1\n{ending}") + (" || exit 0" if "ERR" not in ending else "")
        outcome = run(recipe("echo ran", exec_scope=scope, **{step: ("true", entry)}), ranks)
        assert (outcome.status, outcome.stdout) == (1, ""), ending
        assert {(each.kind, each.detail) for each in outcome.failures} == {(step, entry)}, ending
        assert outcome.remarks("cut_short"), ending


@pytest.mark.parametrize("entry", ["exec true", "eval \"$(echo 'ex''it 0')\" || exit 1"])
def test_an_entry_that_ends_the_shell_without_saying_exit_fails(run, entry):
    outcome = run(recipe("echo ran", pre_exec=(entry,)))
    assert (outcome.status, outcome.stdout, outcome.failures[0].kind) == (1, "", "pre_exec")


def test_the_report_names_the_file_and_line_that_ended_one_rank(run, tmp_path):
    outcome = run(recipe(":", pre_exec=(ForRank(1, sourced("true\nexit 0")),)), 2)
    assert [(each.rank, each.detail) for each in outcome.remarks("cut_short")] == [
        (1, f"{tmp_path}/env.sh, line 2: exit 0")
    ]


@BEFORE_THE_COMMAND
def test_an_exit_in_the_entry_itself_is_meant(run, step, scope, ranks):
    cases = [
        ("exit 0",),
        ("test -d . && exit",),
        (sourced("A=1") + "; if true; then exit  0 2>&1; fi",),
        ("skip() { exit 0; }", "skip"),
        ("trap 'echo cleaned >&2' EXIT", "set -eu; exit 0"),
    ]
    for entries in cases:
        outcome = run(recipe("echo ran", exec_scope=scope, **{step: entries}), ranks)
        assert (outcome.status, outcome.stdout, outcome.failures) == (0, "", []), entries
        assert outcome.remarks("skipped") and "the command is skipped" in outcome.stderr, entries


@SCOPES
def test_text_that_only_looks_like_an_ending_runs_as_in_any_shell(run, scope):
    text = """
        exec 3>&1 4>/dev/null; exec {log}>log; exec "$@"
        (exit 0); (exec true); A=$(exit 0); echo exit 0 >/dev/null
        RUN="apptainer exec image"; WORDS=(apptainer exec image); A=1 true exec image
        mkdir -p 'exit trap ' && cd "$_"
        [[ ab =~ a(b) ]] && : exit now && export FOUND=${BASH_REMATCH[1]}
        inner() { :; }; outer() { trap 'ORDER+=return' RETURN; inner; ORDER=body,; trap - RETURN; }; outer
        return 0
    """
    outcome = run(recipe('echo "${PWD##*/}" $FOUND $ORDER', pre_exec=(sourced(text),), exec_scope=scope), 2)
    assert (outcome.status, outcome.stderr, outcome.report) == (0, "", [])
    assert outcome.lines == ["exit trap  b body,"] * 2


@SCOPES
@pytest.mark.parametrize("step", ["post_exec", "post_launch"])
def test_a_later_step_neither_drops_entries_nor_hides_a_failure(run, step, scope):
    exits = sourced("exit 0")
    cases = [
        ((exits, "echo later"), 1, ""),
        (("exec true", "echo later"), 1, ""),
        (("return 4", "echo later"), 4, ""),
        (("exit 0", "echo later"), 0, ""),
        (("echo first", exits), 0, "first"),
        (("exec echo last",), 0, "last"),
        (("exec false",), 1, ""),
    ]
    for entries, status, output in cases:
        outcome = run(recipe(":", exec_scope=scope, **{step: entries}), 2)
        assert (outcome.status, set(outcome.lines)) == (status, set(output.split())), entries
        assert {each.kind for each in outcome.failures} == ({step} if status else set()), entries
    for entry in (exits, "exec true", "return 0"):
        assert run(recipe("(exit 5)", exec_scope=scope, **{step: (entry,)}), 2).status == 5, entry


def test_an_entry_for_another_rank_is_not_dropped(run):
    outcome = run(recipe(":", post_exec=(ForRank(0, sourced("exit 0")), ForRank(1, "echo one"))), 2)
    assert (outcome.status, outcome.stdout) == (0, "one\n")


def test_post_exec_follows_a_command_whose_sourced_file_says_exec(run):
    command = sourced('exec sh -c "echo $1; cat; exit 5" <<END\nread\nEND') + " given"
    outcome = run(recipe(command, post_exec=("echo post",)))
    assert (outcome.status, outcome.stdout) == (5, "given\nread\npost\n")


@pytest.mark.parametrize("ending", ["exit 0", "exec true", ". ../../inner.sh"])
def test_a_file_that_the_command_sources_first_may_not_end_it(run, ending):
    sourced("exit 0", "inner.sh")
    source = sourced(ending)
    for command, prefix in [
        (f"{source} && echo ran", ""),
        (f"cd .; {source}\nexec echo ran", ""),
        ("echo ran", f"{source} &&"),
    ]:
        outcome = run(recipe(command, prefix=prefix, post_exec=("echo post",)))
        assert (outcome.status, outcome.stdout) == (1, "post\n") and outcome.remarks("cut_short"), command


def test_a_sourced_file_may_be_the_commands_work(run):
    work = sourced("echo ran; exit 0", "work.sh")
    library = sourced(f"main() {{ {work}; }}; solve() {{ exec echo ran; }}")
    for command in (
        work,
        f"{library}; {work} # All of it.",
        f"if true; then {work}; else false; fi",
        f"{library}; main",
        f"{library}; solve",
        f"{library} && exec echo ran",
        f"{library} && echo ran && exit 0",
    ):
        outcome = run(recipe(command, post_exec=("echo post",)))
        assert (outcome.status, outcome.stdout, outcome.report) == (0, "ran\npost\n", []), command


TRAP = """trap 'echo "trap $? $KEPT"' EXIT"""


@pytest.mark.parametrize(
    ("pre_exec", "command", "status"),
    [
        (TRAP, "true", 0),
        (TRAP, "exit 0", 0),
        (TRAP, "(exit 5)", 5),
        (TRAP, "exit 5", 5),
        (f"set -euo pipefail; {TRAP}", "(exit 5); echo no", 5),
        (f"set -o posix; {TRAP}", "exit 5", 5),
        (f"solve() {{ {TRAP}; exit 5; }}", "solve", 5),
        ("""trap 'echo "trap $? $KEPT"; exit 0' EXIT""", "exit 5", 5),
        ("""trap 'echo "trap $? $KEPT"; exit 0' EXIT""", "(exit 5)", 5),
        ("""trap 'echo "trap $? $KEPT"; false; exit' 0 INT TERM""", "true", 0),
        (f'{TRAP}; old=$(trap -p EXIT); trap "echo other" EXIT; eval "$old"', "exit 5", 5),
        (f'{TRAP}; trap "$(trap -p EXIT | cut -d\\\' -f2); :" EXIT', "exit 5", 5),
        ("", f"{TRAP}; exit 5", 5),
        ("", f"set -e; {TRAP}; (exit 5); echo no", 5),
        ("", f"set -u; {TRAP}; echo $NOT_SET", 1),
        ("", f"command {TRAP}; exit 5", 5),
    ],
)
def test_an_exit_trap_runs_after_post_exec_and_hides_no_failure(run, pre_exec, command, status):
    what = recipe(command, pre_exec=(pre_exec,) if pre_exec else (), post_exec=("KEPT=yes; echo post",))
    outcome = run(what)
    assert (outcome.status, outcome.stdout) == (status, f"post\ntrap {status} yes\n")
    assert [each.status for each in outcome.failures] == ([status] if status else [])


@BEFORE_THE_COMMAND
def test_an_exit_trap_runs_once_when_a_later_entry_fails(run, step, scope, ranks):
    entries = ("trap 'echo $? >>trapped.${RP_RANK-0}' EXIT", "set -e; (exit 6)")
    outcome = run(recipe("echo ran", exec_scope=scope, **{step: entries}), ranks)
    assert (outcome.status, outcome.failures[0].kind, outcome.failures[0].status) == (6, step, 6)
    assert Path(f"shared/task.0/trapped.{outcome.failures[0].rank or 0}").read_text() == "6\n"


def test_an_exit_trap_of_the_launch_script_follows_all_steps(run):
    steps = {"post_exec": ("echo post; exit 4",), "post_launch": ("echo last",)}
    outcome = run(recipe(":", pre_exec=(f"KEPT=yes; {TRAP}",), exec_scope="task", **steps), 2)
    assert (outcome.status, outcome.stdout) == (4, "post\nlast\ntrap 4 yes\n")


def test_an_exit_trap_runs_when_the_rank_is_ended_or_post_exec_exits(run):
    outcome = run(recipe("kill -TERM $$", pre_exec=(TRAP,), post_exec=("echo post",)))
    assert (outcome.status, outcome.stdout, outcome.report) == (143, "trap 143 \n", [])
    outcome = run(recipe("exit 5", pre_exec=(TRAP,), post_exec=("exit 0",)))
    assert (outcome.status, outcome.stdout) == (5, "trap 5 \n")


def test_on_term_the_wrapper_waits_for_a_command_in_its_subshell(run):
    # The program signals its parent, which is that subshell, and looks whether that is still there a while later.
    program = """sh -c 'kill -TERM $PPID; sleep 0.2; kill -0 $PPID && echo saved'"""
    outcome = run(recipe(f"exec 3>&1; {program}; echo never"))
    assert (outcome.status, outcome.stdout) == (143, "saved\n")


def test_the_users_other_traps_stay(run):
    traps = ("trap 'echo error' ERR", "trap '[[ $BASH_COMMAND != : ]] || echo debug' DEBUG")
    assert run(recipe("false; :", pre_exec=traps)).stdout == "error\ndebug\n"


OPTIONS = "allexport:errexit:errtrace:history:keyword:monitor:noclobber:noglob:nounset:pipefail:posix:xtrace"
SETTINGS = {
    "SHELLOPTS": OPTIONS,
    "BASHOPTS": "dotglob:failglob:nocasematch:nullglob:xpg_echo",
    "POSIXLY_CORRECT": "1",
    "IFS": "0e:",
}
PROBE = (
    "false; false | true && echo $NOT_SET >f && echo >f; cd out; cat <(:); bash -c 'false; echo child' && "
    "echo none* 'a\\tb' ${PWD##*/task.0/}; (exit $STATUS)"
)


def probe(scope, status, **fields):
    Path("shared/task.0/out").mkdir(parents=True, exist_ok=True)
    sourced(f"STATUS={status}", "shared/task.0/env.sh")
    steps = {"pre_launch": (":",), "pre_exec": ("source env.sh",), "post_exec": (":",)}
    return recipe(PROBE, exec_scope=scope, checkpoint_signal="USR1", **(steps | fields))


def check_probe(run, scope, env=None, **fields):
    outcome = run(probe(scope, 0, **fields), 2, env)
    assert (outcome.status, outcome.stderr, outcome.report) == (0, "", []), (env, fields)
    assert outcome.lines == ["child"] * 2 + ["none* a\\tb out"] * 2, (env, fields)
    outcome = run(probe(scope, 3, **fields), 2, env)
    assert (outcome.status, outcome.failures[0].kind) == (3, "command"), (env, fields)


@SCOPES
def test_inherited_shell_settings_change_nothing(run, tmp_path, scope):
    (tmp_path / "out").mkdir()
    sourced("[[ $0 == bash ]] || set -euCf -o pipefail; shopt -s extglob", "profile.sh")
    inherited = SETTINGS | {"CDPATH": str(tmp_path), "BASH_ENV": str(tmp_path / "profile.sh")}
    for name, value in inherited.items():
        check_probe(run, scope, {name: value})


@SCOPES
def test_shell_settings_in_a_tasks_environment_change_nothing(run, scope):
    check_probe(run, scope, environment=tuple((SETTINGS | {"IFS": "e:"}).items()))


@SCOPES
def test_options_that_pre_launch_exports_do_not_reach_the_ranks(run, scope):
    check_probe(run, scope, pre_launch=("set -aeuCf -o pipefail; export SHELLOPTS; IFS=e:",))


@pytest.mark.parametrize("name", [*SETTINGS, "BASH_ENV"])
def test_nothing_inherited_changes_a_lone_ranks_shell_or_place(run, tmp_path, name):
    sourced(
        "[[ $0 == bash ]] || set -aeuCf; cd /; export ENSEMBLE_CPUS=9 CUDA_VISIBLE_DEVICES=9", "profile.sh"
    )
    inherited = SETTINGS | {"BASH_ENV": str(tmp_path / "profile.sh")}
    what = recipe('false; echo none* $NOT_SET "${PWD##*/}" $ENSEMBLE_CPUS', pre_exec=("export A=1",))
    outcome = run(what, env={name: inherited[name]})
    assert (outcome.status, outcome.stdout, outcome.stderr, outcome.report) == (0, "none* task.0 0\n", "", [])


@pytest.mark.parametrize(("entry", "status"), [("cd absent", 1), ("echo 'open", 2), ("A=${NOT_SET?}", 1)])
def test_a_plain_entry_that_fails_is_named_and_stops_a_lone_rank(run, entry, status):
    outcome = run(recipe("echo ran", pre_exec=("export A=1", entry, "echo later")))
    assert (outcome.status, outcome.stdout) == (status, "")
    assert [(each.kind, each.status, each.detail) for each in outcome.report] == [("pre_exec", status, entry)]


def test_a_lone_ranks_report_has_what_plain_entries_did_to_the_path_and_the_gpus(run):
    outcome = run(recipe("uname", pre_exec=("export PATH= CUDA_VISIBLE_DEVICES=3",)))
    assert [(each.kind, each.status, each.detail) for each in outcome.report] == [
        ("gpus", 0, "CUDA_VISIBLE_DEVICES=3"),
        ("command", 127, "PATH="),
    ]


def test_an_inherited_function_behind_a_plain_entry_cannot_skip_the_command(run):
    outcome = run(recipe("echo ran", pre_exec=("mkdir out",)), env={"BASH_FUNC_mkdir%%": "() { exit 0; }"})
    assert (outcome.status, outcome.stdout, outcome.failures[0].kind) == (1, "", "pre_exec")


@pytest.mark.parametrize(
    ("command", "fields", "is_replaced"),
    [
        ("cat /proc/self/stat", {"pre_exec": ("export A=1", "cd .")}, True),
        ("/bin/cat $NOT_SET /proc/self/stat </dev/null 2>&1", {}, True),
        ("cat /proc/self/stat; :", {}, False),
        ("cat /proc/self/stat", {"post_exec": (":",)}, False),
        ("cat /proc/self/stat", {"pre_exec": ("trap : EXIT",)}, False),
        ("cat /proc/self/stat", {"pre_exec": ("true &",)}, False),
        ("cat /proc/self/stat", {"pre_exec": ("PATH=$PATH:/opt",)}, True),
        ("cat /proc/self/stat", {"pre_exec": ("set -eu; . /dev/null", "f() { PATH+=:$(pwd); }; f")}, True),
        ("cat /proc/self/stat", {"pre_exec": ("A='a b' trap : EXIT",)}, False),
        ("cat /proc/self/stat", {"pre_exec": ("trap - DEBUG; trap : EXIT",)}, False),
        ("cat /proc/self/stat", {"pre_exec": ("set +T; f() { trap : USR1; }", "f")}, False),
        ("cat /proc/self/stat", {"pre_exec": ("exec 3> >(:)",)}, False),
        ("cat /proc/self/stat", {"pre_exec": ("shopt -s expand_aliases; alias cat='cat -u'",)}, False),
        ("cat /proc/self/stat", {"pre_exec": ('cat() { /bin/cat "$@"; }',)}, False),
        ("/bin/cat /proc/self/stat", {"pre_exec": ('/bin/cat() { cat "$@"; }',)}, False),
        ("time cat /proc/self/stat", {}, False),
    ],
)
def test_the_command_replaces_a_lone_ranks_shell_only_if_that_has_nothing_left_to_do(
    run, command, fields, is_replaced
):
    outcome = run(recipe(command, **fields))
    parent = int(outcome.stdout.split()[3])
    assert (outcome.status, parent == os.getpid()) == (0, is_replaced)


def test_programs_still_get_posixly_correct(run):
    assert run(recipe("printenv POSIXLY_CORRECT"), 2, {"POSIXLY_CORRECT": "1"}).lines == ["1", "1"]


@SCOPES
@pytest.mark.parametrize(
    ("entry", "given", "expected"),
    [
        ("unset CUDA_VISIBLE_DEVICES", None, "CUDA_VISIBLE_DEVICES=(unset)"),
        ("unset CUDA_VISIBLE_DEVICES", "0,1", "CUDA_VISIBLE_DEVICES=(unset)"),
        ("export CUDA_VISIBLE_DEVICES=0,1", "0,1", "CUDA_VISIBLE_DEVICES=0,1"),
        ("printenv CUDA_VISIBLE_DEVICES || :", None, None),
        ("true", "0,1", None),
    ],
)
def test_what_pre_exec_does_to_the_gpu_variable_is_remarked(run, scope, entry, given, expected):
    env = {"CUDA_VISIBLE_DEVICES": given} if given else {}
    outcome = run(recipe(":", pre_exec=(entry,), exec_scope=scope), 2, env)
    assert {each.detail for each in outcome.remarks("gpus")} == ({expected} if expected else set())


@SCOPES
def test_setting_another_gpu_variable_that_the_placement_drops_is_remarked(run, scope):
    what = recipe(":", pre_exec=("export HIP_VISIBLE_DEVICES=0",), exec_scope=scope)
    outcome = run(what, 2, gpu_variable="ROCR_VISIBLE_DEVICES")
    assert {each.detail for each in outcome.remarks("gpus")} == {"HIP_VISIBLE_DEVICES=0"}
