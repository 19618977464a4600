"""The last lines of a run say what has happened, and give advice that fits how it was started."""

from pathlib import Path

from tests.support import product

SCRIPT = """
    from ensemble import AppManager, Pipeline, Stage, Task

    def check():
        raise ValueError("no <minimum>")

    manager = AppManager({})
    manager.workflow = [Pipeline("p", Stage("s", tasks=Task(name="t", executable="{}"), post_exec={}))]
    manager.run()
"""


def test_a_callback_that_raises_is_named_beside_the_counts():
    said = product.script(SCRIPT.format("", "true", "check")).stderr
    (headline,) = (line for line in said.splitlines() if line.startswith("FAILED: "))
    why = "but the callback of p/s raised ValueError: no <minimum>"
    assert headline.startswith("FAILED: 1 of 1 task done in ") and headline.endswith(f", {why}.")
    assert f"FAILED: 1 of 1 task done, {why}" in product.ensemble("status").stdout
    assert why.replace("<minimum>", "&lt;minimum&gt;") in product.ensemble("report", "last", "-o", "-").stdout


def test_a_script_is_told_how_to_retry_in_a_script():
    said = product.script(SCRIPT.format("", "false", None)).stderr
    assert "YAML" not in said
    advised = said.partition("AppManager(")[2].partition(")")[0]
    assert "DONE: 1 of 1" in product.script(SCRIPT.format(advised, "true", None)).stderr
    assert len(list(Path("sessions").iterdir())) == 1
