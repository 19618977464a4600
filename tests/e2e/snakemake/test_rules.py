"""Rules of every kind, and their failures, on this computer."""

import re
import shutil
import sys
from pathlib import Path

from tests.support import product, snakemake_runs
from tests.support.snakemake_runs import run, words

PLAIN = r"""
config["word"] = "outer"
shell.prefix("set -eu; PREFIX=before; ")
shell.suffix("; echo after >> suffixes")

module inner:
    snakefile: "inner.smk"
    config: {"word": "inner"}

use rule * from inner

rule all:
    input: "out/a b.txt", "out/folder", "out/touched", "out/module", "out/sh"
    default_target: True

rule first:
    output: temp("tmp/first")
    shell: "echo first > {output}"

rule second:
    input: "tmp/first"
    output: "out/{name}.txt"
    log: "logs/{name}.log"
    params: text="it's $HOME"
    threads: 2
    resources: tmpdir="scratch"
    shell:
        '''
        cat {input} - > {output:q} <<'END'
        {params.text} {wildcards.name} {config[word]}
END
        echo $PREFIX $- $OMP_NUM_THREADS $MKL_NUM_THREADS $TMPDIR $TEMP "$(ls -d scratch)" >> {output:q}'''

rule folder:
    output: directory("out/folder"), touch("out/touched")
    shell: "mkdir {output[0]}; echo $TMP > {output[0]}/tmp"

rule other_shell:
    output: "out/sh"
    resources: shell_exec="/bin/sh"
    shell: "echo $0 > {output}"
"""
INNER = """
rule of_the_module:
    output: "out/module"
    shell: "echo {config[word]} > {output}"
"""


def files(folder):
    return {str(path): path.is_file() and path.read_text() for path in Path(folder).rglob("*")}


def test_plain_rules_need_no_snakemake_and_give_what_the_local_executor_gives():
    product.write(INNER, "inner.smk")
    Path("Snakefile").write_text(PLAIN)
    product.finish(product.start(*snakemake_runs.COMMAND, "--cores", "2"))
    expected = files("out"), files("logs"), words("suffixes")
    assert words("out/module") == ["inner"]
    for folder in ("logs", "scratch", ".snakemake"):
        shutil.rmtree(folder)
    Path("suffixes").unlink()

    run(None, "--forceall", "--ensemble-cpus", "2")
    assert (files("out"), files("logs"), words("suffixes")) == expected
    assert not Path("tmp/first").exists()
    [session] = Path("sessions").iterdir()
    assert "second,name=a b" in product.tasks()
    assert not any("-m snakemake --snakefile" in path.read_text() for path in session.glob("journal/*.jsonl"))

    # The metadata are there, and neither of these runs needs a job.
    assert "Nothing to be done" in run(None)
    product.write(INNER.replace("echo", "echo changed"), "inner.smk")
    assert "code has changed" in run(None, "--dry-run", *snakemake_runs.ON_SLURM).lower()
    assert list(Path("sessions").iterdir()) == [session]


OTHERS = """
rule all:
    input: "gathered", "consumed", "scripted"

checkpoint split:
    output: directory("parts")
    threads: 3
    run:
        os.mkdir(output[0])
        for name in "xy":
            Path(output[0], name).write_text(f"{name}{threads} {os.environ['ENSEMBLE_RANKS']} ")

rule gather:
    input: lambda _: sorted(Path(checkpoints.split.get().output[0]).glob("?"))
    output: "gathered"
    shadow: "minimal"
    benchmark: "seconds.tsv"
    envmodules: "tool/1"
    shell: "(cat {input}; echo $LOADED $PWD) > {output}"

rule produce:
    output: pipe("stream")
    shell: "echo $ENSEMBLE_TASK > {output}"

rule consume:
    input: "stream"
    output: "consumed"
    shell: "(cat {input}; echo $ENSEMBLE_TASK) > {output}"

rule scripted:
    output: "scripted"
    script: "script.py"
"""


def test_other_rules_get_a_snakemake_of_their_own_and_a_profile_gives_the_options(monkeypatch):
    monkeypatch.setenv("BASH_FUNC_module%%", "() { export LOADED=$2; }")
    Path("profiles/default").mkdir(parents=True)
    profile = {
        "executor": "ensemble",
        "jobs": 4,
        "ensemble-cpus": 4,
        "software-deployment-method": ["env-modules"],
    }
    product.write(profile, "profiles/default/config.yaml")
    product.write("import os\nopen(snakemake.output[0], 'w').write(os.environ['ENSEMBLE_TASK'])", "script.py")
    product.write(OTHERS, "Snakefile")
    product.finish(product.start(*snakemake_runs.COMMAND))
    *parts, loaded, directory = words("gathered")
    assert (parts, loaded) == (["x3", "1", "y3", "1"], "tool/1")
    assert "/.snakemake/shadow/" in directory
    assert words("seconds.tsv")[0] == "s"
    producer, consumer = words("consumed")
    assert producer == consumer
    assert words("scripted")[0].endswith("/scripted")
    assert [task["state"] for task in product.inspect()["tasks"]] == ["DONE"] * 4


FAILING = """
envvars: "LAB_PIN"

rule all:
    input: "strict", "typo", "flaky", "large", "lazy", "leaky"

rule strict:
    output: "strict"
    log: "strict.log"
    shell: "touch {output}; echo in-the-rules-log > {log}; echo in-the-tasks-log $LAB_PIN; (exit 7) | cat; true"

rule typo_pass:
    output: "typo"
    shell: "ecoh {output}"

rule flaky:
    output: "flaky"
    params: pin=os.environ["LAB_PIN"]
    resources: number=lambda _, attempt: attempt
    shell: "echo {resources.number} >> {output}; test {resources.number} = 2 -a {params.pin} = $LAB_PIN"

rule large:
    output: "large"
    threads: 5
    shell: "touch {output}"

rule lazy:
    output: "lazy"
    shell: "true"

rule leaky:
    output: "leaky"
    retries: 0
    run: raise ValueError(os.environ["LAB_PIN"])
"""


def test_failed_rules_show_their_causes_and_logs_but_no_credential(monkeypatch):
    monkeypatch.setenv("LAB_PIN", pin := "q7Zx41-kkw")
    options = (
        "--keep-going",
        "--retries",
        "1",
        "--latency-wait",
        "0",
        "--ensemble-cpus",
        "2",
        "--config",
        f"lab={pin}",
    )
    printed = run(FAILING, *options, status=1)
    assert re.search(r"strict: \[exit, rank 0 on \S+\] the command exited with status 7", printed)
    assert "| in-the-rules-log" in printed
    assert "| in-the-tasks-log ***" in printed
    assert re.search(r"typo_pass: \[not_found, .*ecoh: command not found", printed)
    assert "rule large: it needs 5 CPUs, but this run has 2" in printed
    assert "MissingOutputException in rule lazy" in printed
    assert "ValueError" in printed
    assert words("flaky") == ["2"]
    assert not Path("strict").exists()
    # Snakemake itself prints its command line, and a failed rule's command with its parameters.
    assert [
        line for line in printed.splitlines() if pin in line and not re.search("test |Command: ", line)
    ] == []
    stored = [*Path("sessions").rglob("*"), *Path(".snakemake/ensemble").rglob("*.sh")]
    assert [path for path in stored if path.is_file() and pin.encode() in path.read_bytes()] == []


def test_snakemake_starts_without_importing_ensemble():
    code = "import sys, snakemake.cli; snakemake.cli.get_argument_parser(); print(*sys.modules)"
    modules = product.finish(product.start(sys.executable, "-c", code)).stdout.split()
    assert sorted(name.partition(".")[2] for name in modules if "ensemble" in name) == [
        "",
        "executor",
        "settings",
    ]
