"""Commands that do other than they seem to get a warning before the queue."""

from pathlib import Path

import pytest

from ensemble.client.job import pitfalls
from tests.support import product
from tests.support.yaml_reading import assert_refused, read


def warnings(fields, **defaults):
    fields = {"command": fields} if isinstance(fields, str) else fields
    return pitfalls.warnings(read({"tasks": [defaults | fields]}).workflow.pipelines, Path.cwd())


@pytest.mark.parametrize(
    "fields",
    [
        'echo "rank $ENSEMBLE_RANK" > run.out',
        "solve >run.out 2>&1",
        "solve 2> 'run.out'",
        "solve &> run.out",
        "solve >& run.out",
        "solve 1>| run.out",
        "solve | tee run.out",
        "solve | grep E > run.out",
        "{ prep; solve; } > run.out",
        "(solve $RP_RANK) > run.out",
        "exec > run.out; solve",
        "bash -c 'solve > run.out'",
        "solve > log.$RP_RANK 2> run.out",
        "solve > $ENSEMBLE_RANKS-run.out",
        "solve > $ENSEMBLE_NODE-run.out",
        "seed=$RP_RANK; out=run.out; solve $seed > $out-run.out",
        "cd $RP_RANK && solve > $SHARED/run.out",
        "if [ $RP_RANK = 0 ]; then prep; fi; solve > run.out",
        "[[ $RP_RANK == 0 ]] && prep\nsolve > run.out",
        "[ -f input ] && solve --seed $((RP_RANK + 1)) > run.out",
        {"command": "solve", "arguments": ["-v", ">", "run.out"]},
        {"command": "solve > run.out", "prefix": "box"},
        {"ranks": 2, "rank_groups": [{"ranks": 1, "command": f"{name} > run.out"} for name in "ab"]},
    ],
)
def test_ranks_that_overwrite_one_file(fields):
    (warning,) = warnings(fields, ranks=2)
    assert "run.out from each of its ranks" in warning and "`stdout`" in warning


@pytest.mark.parametrize(
    "fields",
    [
        {"command": "solve > run.out", "ranks": 1},
        "solve > run.$ENSEMBLE_RANK.out 2>&1",
        'solve > "out.${SLURM_PROCID}" 2> err.$OMPI_COMM_WORLD_RANK',
        "solve > out.$(printf %03d $RANK) 2> $(mktemp) 3> pid.$$",
        "solve > /dev/null 2>&-; echo done >&2",
        "solve >> run.out; solve | tee -a run.out",
        "solve > >(gzip) < input",
        "echo 'a > b' \\> c $((2 > 1)); [[ a > b ]] # > d",
        'n=$((RP_RANK + 1)); out="log $n"; solve > "$out"',
        "mkdir r$RP_RANK && cd r$RP_RANK && solve > run.out",
        "if [ $RP_RANK = 0 ]; then prep; solve > run.out; fi",
        '[ "$RP_RANK" != 0 ] || { prep; solve > run.out; }',
        "((ENSEMBLE_RANK)) && exit 0; solve > run.out",
        "case $RP_RANK in 0) a > a.out ;; *) b ;; esac",
        "bash -c 'solve > out.$1' bash $RP_RANK",
        {"command": "solve", "arguments": [">", "out.$RP_RANK", "a > b"]},
        {"command": "solve > $LOG", "environment": {"LOG": "out.$RP_RANK"}},
        {"command": "solve > run.out", "pre_exec": ["cd rank$RP_RANK"]},
        {"command": "solve > $LOG", "pre_exec": [{0: "LOG=a", 1: "LOG=b"}]},
        {"command": "solve > $(hostname).out", "ranks_per_node": 1},
        {"rank_groups": [{"ranks": 1, "command": f"solve > {name}.out"} for name in "ab"]},
    ],
)
def test_output_that_is_safe(fields):
    assert warnings(fields, ranks=2) == []


@pytest.mark.parametrize(
    "fields",
    [
        "prep && solve",
        "A=1 prep; solve",
        "prep || solve",
        "prep | solve",
        "prep & solve",
        "prep\nsolve\n",
        "cd case && solve",
        "A=1; solve",
        "prep $(solve)",
        "prep <(solve)",
        "prep `solve`",
        "for i in 1 2; do solve; done",
        "(solve)",
        "if prep; then solve; fi",
        {"command": "prep", "arguments": ["&&", "solve"]},
        {"rank_groups": [{"ranks": 1, "command": "prep"}, {"ranks": 1, "command": "prep; solve"}]},
    ],
)
def test_a_part_outside_the_prefix(fields):
    (warning,) = warnings(fields, prefix="box")
    assert "runs `solve` outside its `prefix`" in warning and "bash -c" in warning


@pytest.mark.parametrize(
    "fields",
    [
        "A=1 solve 'a && b' < input > out 2>&1;",
        "solve \\\n  --fast # prep; more\n",
        "bash -c 'prep && solve'",
        "solve $(pwd)/input $((1 + 2)) | tee log",
        {"command": "solve", "arguments": ["a; b"]},
        {"command": "prep && solve", "prefix": "source env.sh &&"},
        {"command": "prep && solve", "prefix": ""},
    ],
)
def test_a_command_that_is_all_inside(fields):
    assert warnings(fields, prefix="box") == []


@pytest.mark.parametrize("command", ["solve # note", "prep\nsolve\n# note\n", "solve <<EOF\ninput\nEOF\n"])
def test_arguments_that_are_lost(command):
    (warning,) = warnings(command, arguments=["lost"])
    assert "loses its `arguments`" in warning
    assert warnings(command) == []


@pytest.mark.parametrize(
    "command",
    ["# note\nsolve", "solve '# a' b#c $# ${#d} \\#", "cat <<EOF >in\n# a\nEOF\nsolve", "solve <<< a"],
)
def test_arguments_that_arrive(command):
    assert warnings(command, arguments=["kept"]) == []


@pytest.mark.parametrize(
    "command",
    [
        "nohup sim &",
        "prep\nsim > log 2>&1 & # note\n",
        "sim & disown",
        "sim & echo $! > pid",
        "(sim &)",
        "a & wait; sim &",
        "for i in 1 2; do sim $i & done",
        "bash -c 'sim &'",
    ],
)
def test_a_last_part_in_the_background(command):
    (warning,) = warnings(command)
    assert "&` in the background" in warning and "`wait`" in warning


@pytest.mark.parametrize(
    "fields",
    [
        "a & b & wait",
        "for i in 1 2; do sim $i & done; wait",
        "monitor & sim",
        "a && b &> log 2>&1 |& c",
        "sim '&' \\& $((1 & 2)) # &",
        "echo $(sim &)",
        "bash -c 'sim & wait'",
        "trap wait EXIT; sim &",
        {"command": "sim &", "post_exec": ["wait"]},
        {"command": "sim", "arguments": ["&"]},
    ],
)
def test_nothing_is_left_in_the_background(fields):
    assert warnings(fields) == []


def test_a_run_warns_of_lost_arguments_and_background_processes():
    study = {"resource": {"resource": "local.localhost", "cpus": 2}}
    study["tasks"] = [
        {"name": "noted", "command": "echo RAN # note", "arguments": ["lost"]},
        {"name": "left", "command": "nohup sh -c 'sleep 60; echo late' &"},
        {"name": "awaited", "command": "sh -c 'sleep 0.1; echo late' & wait"},
        {"name": "after", "command": "sh -c 'sleep 0.1; echo late' &", "post_exec": ["wait"]},
        {"name": "lines", "command": "echo RAN", "pre_exec": ["false\ntrue"]},
    ]
    said = product.run(study).stderr
    assert said.count("noted loses its `arguments`") == said.count("left leaves `nohup sh") == 1
    outputs = {name: product.output(task).strip() for name, task in product.tasks().items()}
    assert outputs == {"noted": "RAN", "left": "", "awaited": "late", "after": "late", "lines": "RAN"}


def test_a_run_warns_once_of_each_and_the_remedies_work():
    study = {"resource": {"resource": "local.localhost", "cpus": 2, "launch_method": "fork"}}
    study["tasks"] = [
        {"name": "lost-{{n}}", "sweep": {"n": [1, 2, 3]}, "ranks": 2, "command": "echo $RP_RANK > run.out"},
        {"name": "kept", "ranks": 2, "command": "echo $RP_RANK", "stdout": "run.out"},
        {"name": "outside", "prefix": "env BOX=in", "command": "true && printenv BOX; true"},
        {"name": "inside", "prefix": "env BOX=in", "command": "bash -c 'true && printenv BOX'"},
    ]
    said = product.run(study).stderr
    assert said.count("lost-1 (and 2 more tasks) writes to run.out") == 1
    assert said.count("outside runs `printenv BOX` outside") == 1
    tasks = product.tasks()
    assert sorted(product.output(tasks["kept"]).split()) == ["0", "1"]
    assert [product.output(tasks[name]) for name in ("outside", "inside")] == ["", "in\n"]


def test_tasks_that_callbacks_add_give_one_warning():
    done = product.script("""
        from ensemble import AppManager, Pipeline, Stage, Task

        def add():
            if len(pipeline.stages) < 3:
                task = Task(executable="true && true", prefix="env")
                pipeline.add_stages(Stage(tasks=task, post_exec=add))

        pipeline = Pipeline(stages=[Stage(tasks=Task(executable="true"), post_exec=add)])
        manager = AppManager()
        manager.workflow = [pipeline]
        manager.run()
    """)
    assert done.stderr.count("outside its `prefix`") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"command": "-n 4 ./solver"},
        {"executable": " --bind-to", "arguments": ["core", "a"]},
        {"command": "a", "prefix": "-x A"},
    ],
)
def test_a_launchers_options_in_place_of_a_program(fields):
    assert_refused(
        {"tasks": [fields]}, "run.yaml:", "begins with the option -", "`ranks`", "`launcher_options`"
    )


def test_a_prefix_may_take_options_from_the_command():
    assert warnings("-n 5 ./solver", prefix="nice") == []


@pytest.fixture
def mpi_programs(allreduce):
    Path("md").symlink_to(allreduce("openmpi"))
    Path("fit.py").write_text("import sys\nfrom mpi4py import MPI\n")


@pytest.mark.parametrize(
    "fields",
    [
        "./md 1 && ./md 2",
        "./md 1; echo; time ./md 2",
        "python3 -u {{here}}/fit.py\n./md 2",
        "gmx_mpi grompp && A=1 ./md 2",
        "for i in a b; do ./md 2; done",
        {"command": "./md", "arguments": ["&&", "./md", "2"]},
        {"command": "./md 2", "pre_exec": ["./md 1"]},
        {"command": "./md 1 && ./md 2", "ranks": 1, "mpi": True},
    ],
)
def test_ranks_that_start_mpi_twice(mpi_programs, fields):
    (warning,) = warnings(fields, ranks=2)
    assert "starts MPI a second time in its ranks, with `" in warning and "./md 2`" in warning


@pytest.mark.parametrize(
    "fields",
    [
        "mkdir -p out && ./md && gzip log",
        "if [ -f restart ]; then ./md 1; else ./md 2; fi",
        "for i in a b; do touch $i; done; ./md",
        "ldd {{here}}/md; ./md",
        {"command": "./md 1 && ./md 2", "ranks": 1},
        {"command": "./md 2", "pre_launch": ["./md 1"]},
    ],
)
def test_ranks_that_start_mpi_once(mpi_programs, fields):
    assert warnings(fields, ranks=2) == []


@pytest.fixture
def own_files():
    Path("data").mkdir()
    for name in ("fit.py", "in put", "data/1.txt"):
        Path(name).touch()


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ("python fit.py > log", "fit.py"),
        ("solve --deck=./data/1.txt", "data/1.txt"),
        ("prep && solve < data/1.txt", "data/1.txt"),
        ("solve 'in put'", "in put"),
        ({"command": "python", "arguments": ["fit.py"]}, "fit.py"),
        ({"command": "solve data/{{n}}.txt", "sweep": {"n": [1, 2]}}, "data/1.txt"),
        ({"command": "python fit.py data/1.txt", "upload_input_data": ["fit.py"]}, "data/1.txt"),
    ],
)
def test_a_file_beside_the_workflow_is_not_in_the_sandbox(own_files, fields, name):
    (warning,) = warnings(fields)
    assert "runs in a sandbox that lacks it" in warning
    assert warning.endswith("{{here}}/" + name + ".")


@pytest.mark.parametrize(
    "fields",
    [
        "python {{here}}/fit.py absent.txt data",
        "echo fit.py",
        "make > fit.py; python fit.py",
        "make -o fit.py && python fit.py",
        "cp {{here}}/*.py . && python fit.py",
        {"command": "python fit.py", "workdir": "{{here}}"},
        {"command": "python fit.py", "pre_exec": ["cd {{here}}"]},
        {"command": "solve data/1.txt", "upload_input_data": ["data"]},
        {"command": "python fit.py", "templates": ["data/1.txt > fit.py"]},
        {"command": "make fit.py", "download_output_data": ["fit.py"]},
    ],
)
def test_a_file_that_can_get_into_the_sandbox_gets_no_warning(own_files, fields):
    assert warnings(fields) == []
