"""`templates`: what is filled, what is kept, and what is refused."""

import json
from pathlib import Path

import msgspec
import pytest

from ensemble import Task
from ensemble.exceptions import EnTKValueError
from ensemble.session import templates
from ensemble.workflow.objects import Compiler
from ensemble.workflow.work import what_differs
from tests.support.yaml_reading import assert_refused, tasks

SWEPT = "variables: {steps: 5}\ntasks:\n- command: x\n  sweep: {T: [1.50]}\n  templates: [%s]\n"


def filled(task, name="in.tmpl"):
    return templates.fill(Path(name).read_bytes(), dict(task.inputs[-1].filling.values))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (b"T {{T}} ${x} $(v_x) {{ steps }}\r\nrun\r\n", b"T 1.50 ${x} $(v_x) 5\r\nrun\r\n"),
        (b"{{1,0},{0,1}} {{a, b}} {{.Id}} {{T} }} {{\n}}", None),
        (b"{{{{T}}}} {{{T}}} ${{{T}}}", b"{{T}} {1.50} ${1.50}"),
        (b"# \xc5ngstr\xf6m \0 {{T}}", b"# \xc5ngstr\xf6m \0 1.50"),
        ("Å {{T}}".encode("utf-8-sig"), "Å 1.50".encode("utf-8-sig")),
        ("Å {{T}}\r\n".encode("utf-16"), "Å 1.50\r\n".encode("utf-16")),
        (b"", None),
    ],
)
def test_only_placeholders_change(written, expected):
    Path("in.tmpl").write_bytes(written)
    assert filled(*tasks(SWEPT % "in.tmpl")) == (expected or written)


def test_a_column_that_only_a_template_uses_is_read_and_its_value_stays_text():
    Path("cases.csv").write_text("Kind,Time Step\nin,{{kind}} \\1\n")
    Path("in.tmpl").write_text("{{time_step}} {{here.name}}")
    (task,) = tasks("tasks: [{command: x, sweep: {file: cases.csv}, templates: ['{{kind}}.tmpl > in']}]")
    assert filled(task).decode() == "{{kind}} \\1 " + Path.cwd().name


def test_a_task_holds_only_the_values_that_its_template_uses():
    Path("in.tmpl").write_text("{{T}} {{T}}" + " filler" * 10_000)
    (task,) = tasks(SWEPT % "in.tmpl")
    assert task.inputs[0].filling.values == (("T", "1.50"),)
    assert "filler" not in json.dumps(msgspec.to_builtins(task))


@pytest.mark.parametrize(
    ("text", "entry", "words"),
    [
        (
            "a\r\n\r\nrun {{step}}",
            "in.tmpl",
            ["run.yaml:5", "in.tmpl:3", "Did you mean 'steps'?", "T='1.50'"],
        ),
        ("\n{{T.stme}}", "in.tmpl", ["in.tmpl:2", "'stem'"]),
        ("{{sandbox:a/b}}", "in.tmpl", ["in.tmpl:1", "link_input_data"]),
        ("", "in.tmp", ["run.yaml:5", "Did you mean 'in.tmpl'?"]),
        ("", ".", ["no plain file"]),
        ("", "$SHARED/in.tmpl", ["a file of your own"]),
        ("", "'in.tmpl > {{here}}/'", ["would replace the template"]),
        ("", "a > b > c", ["neither"]),
    ],
)
def test_what_is_refused(text, entry, words):
    Path("in.tmpl").write_text(text)
    assert_refused(SWEPT % entry, *words)


def test_in_python_the_values_are_the_metadata():
    def compiled(**metadata):
        return Compiler().task(Task(command="x", templates="in.tmpl > in", metadata=metadata), "md")

    Path("in.tmpl").write_text("{{T}} {{cif.stem}} {{here}}")
    assert filled(compiled(T=1.5, cif=Path("a/b.cif"), other=[1])) == f"1.5 b {Path.cwd()}".encode()
    with pytest.raises(EnTKValueError, match=r"md: templates: .*in.tmpl:1: \{\{cif.stem\}\}.*`metadata`"):
        compiled(T=1)
    with pytest.raises(EnTKValueError, match=r"\{\{T\}\} is unfit"):
        compiled(T=None, cif="x")


def test_another_value_is_other_work_and_other_text_is_left_to_the_files_digest():
    Path("in.tmpl").write_text("{{steps}}")
    (first,) = tasks(SWEPT % "in.tmpl")
    assert what_differs(first, *tasks(SWEPT.replace("5}", "6}") % "in.tmpl")) == "{{steps}} in in.tmpl"
    assert what_differs(first, *tasks(SWEPT % "in.tmpl > other")) == "its input staging"
    Path("in.tmpl").write_text("{{steps}} {{T}}")
    assert what_differs(first, *tasks(SWEPT % "in.tmpl")) is None
