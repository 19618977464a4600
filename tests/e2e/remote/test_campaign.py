"""Whole studies through `--on`, from a laptop that has nothing of Linux's to a real sshd."""

import json
import os
from pathlib import Path

from tests.support import product
from tests.support.sshd import GREETING, on
from tests.support.waiting import until, wait_for

CAMPAIGN = """
    name: melt
    incremental: true
    resource: {resource: ../site/cluster.yaml, nodes: 1, walltime: 5}
    shared_data: [potentials]
    outputs: ["{{sandbox:all/sum}}/sum.txt > results/sum.txt"]
    stages:
      - name: all
        tasks:
          - name: md-{{case}}
            sweep: {file: cases.csv}
            templates: [in.tmpl > in]
            upload_input_data: ["starts/{{case}} it's é.txt > start"]
            link_input_data: [$SHARED/potentials]
            command: ./bin/md
            results: {T: 'T (\\d+)', node: 'on (\\w+)'}
            download_output_data: ["out > results/{{case}} \\"é\\".txt"]
          - name: sum
            after: md-*
            command: sh {{here}}/sum.sh "$ENSEMBLE_AFTER" | tee {{here}}/table.txt > sum.txt
            creates: ["{{here}}/table.txt"]
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        if text.startswith("#!"):
            Path(name).chmod(0o755)


def reasons(plan):
    return {
        task["path"].rpartition("/")[2]: task["reason"]["kind"] for task in json.loads(plan.stdout)["tasks"]
    }


def test_a_campaign_is_planned_run_watched_changed_run_again_and_fetched(sshd, slurm, monkeypatch):
    sshd.set_profile(slurm.variables)
    for name in slurm.variables:
        monkeypatch.delenv(name)
    write({"site/cluster.yaml": "extends: base.yaml\n", "site/base.yaml": "extends: generic.slurm\n"})
    os.mkdir(folder := "Ann's étude 1")
    monkeypatch.chdir(folder)
    product.write(CAMPAIGN, "melt.yaml")
    write(
        {
            "cases.csv": "case,T\na,300\nb,320\n",
            "in.tmpl": "T {{T}}\n",
            "potentials/lj/argon": "argon\n",
            "bin/md": '#!/bin/sh\ncat in start potentials/lj/argon | tee out; echo "on $SLURMD_NODENAME"\n',
            "sum.sh": 'echo $(($(wc -l < "$1") - 1)) runs\n',
            "private.txt": "no part of the study",
            **{f"starts/{case} it's é.txt": f"start {case}\n" for case in "abc"},
        }
    )
    commands = 0

    def there(*arguments, **options):
        nonlocal commands
        done, commands = on("cluster", *arguments, **options), commands + 1
        assert sshd.logins() == commands
        return done

    plan = there("plan", "melt.yaml", "--json")
    assert reasons(plan) == {"md-a": "new", "md-b": "new", "sum": "new"}
    assert "#SBATCH" in json.loads(plan.stdout)["batch_script"]
    assert GREETING in plan.stderr and "Sending 10 files" in plan.stderr
    assert not sshd.copy_of("private.txt").exists()

    started = there("run", Path("melt.yaml").absolute(), "--detach")
    assert "Sending" not in started.stderr and "Next: ensemble --on cluster inspect melt-" in started.stderr
    assert Path(started.stdout.strip()).parent == sshd.copy_of("sessions")
    assert json.loads(there("status", "melt", "--watch", "--json").stdout.splitlines()[-1])["state"] == "DONE"
    # The pilot copies `outputs` just after the session's end, and `fetch` does not depend on that.
    names = ['results/a "é".txt', 'results/b "é".txt', "results/sum.txt", "table.txt"]
    assert there("fetch", "last").stdout.splitlines() == names
    assert Path(names[0]).read_text() == "T 300\nstart a\nargon\n"
    assert Path("table.txt").read_text() == "2 runs\n"

    write({"cases.csv": "case,T\na,300\nb,330\nc,340\n", "results/sum.txt": "my notes\n"})
    Path("in.tmpl").touch()
    plan = there("plan", "melt.yaml", "--json")
    assert reasons(plan).keys() == {"md-b", "md-c", "sum"}
    assert "Sending 2 files" in plan.stderr
    assert "3 of 4 tasks will run" in there("run", "melt.yaml").stderr
    rows = json.loads(there("results", "melt", "md-*", "--json").stdout)
    assert [(row["case"], row["results.T"]) for row in rows] == [("a", 300), ("b", 330), ("c", 340)]
    assert all(row["node"].startswith("node") for row in rows)

    fetched = there("fetch", "melt", status=1)
    assert fetched.stdout.splitlines() == ['results/b "é".txt', 'results/c "é".txt', "table.txt"]
    assert "results/sum.txt is not fetched" in fetched.stderr
    assert (Path("results/sum.txt").read_text(), Path("table.txt").read_text()) == ("my notes\n", "3 runs\n")
    page = there("report", "last").stdout.strip()
    assert page == f"{Path(started.stdout.strip()).name}.html" and "md-c" in Path(page).read_text()
    write({"answer": "y\n"})
    with open("answer") as typed:
        assert "Removed 2 replaced results" in there("clean", "last", stdin=typed).stdout
    assert not Path("sessions").exists()


def test_files_stay_as_they_are_for_a_live_session_until_it_is_given_the_change(sshd):
    text = """
        resource: {resource: local.localhost, cpus: 2}
        tasks:
          - {name: first, command: "%s"}
          - {name: quick, command: "touch {{here}}/same.txt", creates: ["{{here}}/same.txt"]}
          - name: "{{f.stem}}"
            after: first
            sweep: {f: {glob: "in/*.txt"}}
            command: cat {{f}} {{here}}/late.txt
    """
    product.write(text % f"touch {Path('began').absolute()}; {until('go')}", "study.yaml")
    write({"in/a.txt": "a\n", "in/b.txt": "b\n", "late.txt": "old\n"})
    on("cluster", "run", "study.yaml", "--detach")
    wait_for(lambda: Path("began").exists() and sshd.copy_of("same.txt").exists(), "the first tasks")
    write({"late.txt": "new\n", "in/c.txt": "c\n"})
    Path("in/b.txt").unlink()

    plan = on("cluster", "plan", "study.yaml", "--incremental", "--json")
    assert reasons(plan)["c"] == "new" and json.loads(plan.stdout)["removed"][0].endswith("/b")
    assert ".ensemble" not in plan.stdout
    refused = on("cluster", "run", "study.yaml", status=2)
    assert "in/b.txt, late.txt: that has changed here" in refused.stderr and "Sending" not in refused.stderr
    assert sshd.copy_of("late.txt").read_text() == "old\n"
    assert sorted(os.listdir(sshd.copy_of("in"))) == ["a.txt", "b.txt"]

    with sshd.copy_of("late.txt").open() as held:
        assert (
            "removed, as here: in/b.txt"
            in on("cluster", "run", "study.yaml", "--incremental", "--detach").stderr
        )
        assert (held.read(), os.fstat(held.fileno()).st_nlink) == ("old\n", 1)
    Path("go").touch()
    on("cluster", "status", "--watch")
    tasks = product.tasks(next(sshd.copy_of("sessions").iterdir()))
    assert {name: product.output(tasks[name]) for name in "ac"} == {"a": "a\nnew\n", "c": "c\nnew\n"}
    assert {name: task["attempts"] for name, task in tasks.items()} == {
        "first": 1,
        "quick": 1,
        "a": 1,
        "c": 1,
    }


def test_the_host_s_own_files_serve_a_workflow_and_a_mended_input_reaches_a_resume(sshd, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    monkeypatch.setenv("ENSEMBLE_REMOTE_DIRECTORY", "$HOME/scratch")
    write({"home/mine.txt": "", "x.in": "x\n", "y.in": "y\n", "check": "#!/bin/sh\nexit 3\n"})
    write(
        {
            sshd.home / name: text
            for name, text in {"d/x.cif": "", "t.csv": "n\n7\n", "t.tmpl": "{{n}}\n"}.items()
        }
    )
    text = """
        tasks:
          - name: use
            sweep: {cif: {glob: ~/d/*.cif}, file: ~/t.csv}
            templates: [~/t.tmpl > t]
            upload_input_data: ["{{cif.stem}}.in > in"]
            command: cat t in > out; {{here}}/check
            download_output_data: [out, "out > ~/kept", "out > ../beside"]
          - {name: other, command: "true", workdir: "{{here}}", arguments: [~/mine.txt]}
    """
    failed = on("cluster", "run", product.write(text), status=1)
    assert "cluster lacks ~/mine.txt, which this computer has" in failed.stderr
    assert sorted(os.listdir(sshd.home / "scratch" / Path.cwd().relative_to("/"))) == [
        *("check", "run.yaml", "sessions", "x.in")
    ]
    write({"check": "#!/bin/sh\n"})
    assert "Sending 1 file" in on("cluster", "resume", "last", "--retry-failed").stderr
    fetched = on("cluster", "fetch", "last", "--to", "all/of it", status=1)
    assert (fetched.stdout, Path("all/of it/out").read_text()) == ("all/of it/out\n", "7\nx\n")
    assert (
        "../beside: that is outside this folder" in fetched.stderr and f"{sshd.home}/kept" in fetched.stderr
    )
    assert os.listdir("all") == ["of it"]
    profiles = on("cluster", "export", "last", "--radical", "prof").stdout.split()
    assert "prof/tasks.prof" in profiles and all(map(os.path.getsize, profiles))


def test_a_list_from_stdin_and_a_submitted_command_bring_their_files(sshd):
    write({"up.sh": '#!/bin/sh\ntr a-z A-Z < "$1"\n', "a b.txt": "one\n", "c.txt": "two\n", "out/keep": ""})
    write({"list": "./up.sh 'a b.txt' > out/1\n# cat list\nfalse\n"})
    with open("list") as lines:
        done = on("cluster", "run", "--each-line", "-", "--name", "-x y", stdin=lines, status=1)
    assert "Sending 2 files" in done.stderr
    words = ("sh", "-c", './up.sh "$0" > "$1"', "c.txt", "--it's $HOME!\\ é")
    assert on("cluster", "submit", "last", "--", *words).stdout.startswith("submitted.")
    on("cluster", "status", "last", "submitted", "--watch")
    assert on("cluster", "fetch", "last").stdout.splitlines() == [words[-1], "out/1"]
    assert (Path("out/1").read_text(), Path(words[-1]).read_text()) == ("ONE\n", "TWO\n")


def test_files_that_are_not_sent_are_explained_before_and_after_the_run(sshd):
    study = "tasks: [{command: 'sh {{here}}/main.sh'}, {command: cat deck.txt}]"
    write({"study.yaml": study, "main.sh": 'cat "$(dirname "$0")/deck.txt"', "deck.txt": ""})
    said = on("cluster", "run", "study.yaml", status=1)
    assert said.stderr.count("names deck.txt, which is in the workflow directory") == 1
    assert "only the files that the workflow names are sent" in said.stdout + said.stderr
