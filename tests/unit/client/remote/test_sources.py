"""Which of the laptop's files a workflow or a list of commands sends."""

import contextlib
import os
from pathlib import Path

import pytest

from ensemble.client.remote.laptop.connection import Connection
from ensemble.client.remote.laptop.sources import Sources
from ensemble.exceptions import Refused
from ensemble.workflow.overrides import NO_OVERRIDES, Overrides
from tests.support import product


@pytest.fixture
def sources(monkeypatch):
    monkeypatch.setattr(Connection, "channel", property(lambda self: pytest.fail("it needs no login")))
    os.mkdir("my [1] study")
    monkeypatch.chdir("my [1] study")
    with contextlib.closing(Sources(Connection("host"))) as made:
        yield made


def make(*names, text=""):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return set(names)


def sent(sources):
    return set(map(os.path.relpath, sources.offer()[0].versions))


def test_a_workflow_sends_all_that_it_names_and_nothing_else(sources):
    text = """
        resource: {resource: generic.slurm, walltime: 5, setup: ["source {{here}}/env.sh"]}
        pools: {a: {resource: ./machines/a.yaml}}
        variables: {deck: old.tmpl, lib: "{{here}}/lib"}
        python_envs: {e: ["-r req/base.txt", "./wheels/x.whl", numpy]}
        shared_data: [../common]
        outputs: [out > results/out]
        tasks:
          - sweep: {file: cases.csv, n: {from: 1, to: 3}}
            command: ./md --in={{here}}/in-{{n}}.dat {{here}}/parts/*.p > {{here}}/logs/{{n}}
            templates: ["{{deck}}"]
            upload_input_data: ["up/{{case}}"]
            environment: {PYTHONPATH: "{{lib}}:{{here}}:/usr/lib"}
          - sweep: {cif: {glob: "cifs/**/*.cif"}}
            command: use {{cif}} {{cif}}.idx /etc/passwd
            pre_exec: ["python -c \\"open('{{here}}/quoted.txt')\\""]
            depends_on_files: [modules]
            copy_input_data: ["{{here}}/copied", "client:///also"]
          - {command: "python fit.py 2 '*' 3 >> log", workdir: "{{here}}", creates: [table.txt]}
          - {command: "cat {{here}}/table.txt {{here}}/$NAME", workdir: case}
    """
    wanted = make(
        *(
            "env.sh",
            "lib/a.py",
            "wheels/x.whl",
            "../common/deep/file",
            "md",
            "in-1.dat",
            "in-3.dat",
            "parts/1.p",
        ),
        *("up/x", "up/y", "cifs/a.cif", "cifs/a.cif.idx", "cifs/sub/b.cif", "quoted.txt", "modules/m.py"),
        *("copied", "also", "fit.py", "case/system/dict", "table.dat", "pkg/setup.py"),
    )
    wanted |= make("cases.csv", text="case\nx\ny\n") | make("new.tmpl", text="read {{here}}/table.dat {{n}}")
    wanted |= make("machines/a.yaml", text="extends: b.yaml") | make(
        "machines/b.yaml", text="extends: a.yaml"
    )
    wanted |= make("req/base.txt", text="-c more.txt # why\n-e ./pkg\n") | make(
        "req/more.txt", text="-r base.txt"
    )
    make(
        "old.tmpl",
        "in-4.dat",
        "parts/1.q",
        "up/z",
        "cifs/a.txt",
        "log",
        "logs/1",
        "table.txt",
        "results/out",
        "secret",
    )
    make("modules/.git/HEAD", "modules/__pycache__/m.pyc", "modules/venv/pyvenv.cfg")
    make("case/sessions/s/session.json", "case/sessions/s/sandbox/x")
    os.symlink("..", "modules/up")
    os.symlink("nowhere", "modules/dangling")
    os.symlink("../secret", "modules/linked")
    os.mkfifo("modules/pipe")
    home = os.environ["HOME"]
    sources.add_workflow(product.write(text), Overrides.parse({}, ["deck=new.tmpl"]))
    assert sent(sources) == wanted | {"run.yaml", "modules/linked"}
    assert {"logs", "results"} <= set(map(os.path.relpath, sources.offer()[0].directories))
    assert os.environ["HOME"] == home


@pytest.mark.timeout(20)
def test_a_huge_sweep_is_not_walked(sources):
    text = """
        tasks:
          - sweep: {n: {from: 1, to: 9000000}}
            command: python {{here}}/fit.py --seed {{n}} > {{here}}/out/{{n}}
            workdir: "{{here}}"
    """
    sources.add_workflow(product.write(text), NO_OVERRIDES)
    assert make("fit.py") | {"run.yaml"} == sent(sources)


def test_a_list_sends_the_files_among_its_words(sources):
    wanted = make("list", "run.sh", "a b", "c'd", "in", "opt", "x1.dat", "case/f", "../up", "inner.sh")
    make("out", "comment", "Documents/letter")
    lines = """./run.sh 'a b' "c'd" <in --file=opt x?.dat>out # comment
        cd case && cat ../up; echo $((2 * 3)) . .. "Documents are done"; bash -c './inner.sh 1'"""
    sources.add_list("list", lines)
    assert sent(sources) == wanted


def test_an_error_has_the_paths_that_the_user_has_written(sources):
    with pytest.raises(Refused, match=r"^run.yaml:1: .* there is no in.tmpl\."):
        sources.add_workflow(product.write("tasks: [{command: x, templates: [in.tmpl]}]"), NO_OVERRIDES)
