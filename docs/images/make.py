"""Makes the pictures beside this file: `python -m docs.images.make`, from the root, with the test extra and Pillow.

The plan is a real one. The report's journal is written by the real core and scheduler for Frontier's nodes, but
its tasks are only played, with made-up times and failures.
"""

import io
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from html import escape
from pathlib import Path

from PIL import Image

from ensemble.model.attempt import Usage
from ensemble.model.cause import Cause
from ensemble.model.job import JobRequest
from ensemble.views.report import page
from resource_configs.catalog import load_machine
from tests.support.browser import Browser
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import pipeline, stage, task
from tests.support.simulator.workers import Fate

HERE = Path(__file__).parent
STUDY = """\
name: events
resource: {resource: ornl.frontier, project: ABC123, walltime: 60, nodes: 4}
pipelines:
  - name: "event-{{event}}"
    sweep: {event: [C01, C02, C03, C04]}
    stages:
      - name: forward
        tasks:
          - {name: solver, command: /bin/true, ranks: 8, cores_per_rank: 7, gpus_per_rank: 1}
"""


def campaign(home: Path) -> Simulation:
    chance = random.Random(7)
    events = [
        pipeline(
            f"event-{number:02}",
            stage("mesh", task("mesher", ranks=4, cores=7, command="./mesher")),
            stage("forward", task("solver", ranks=16, cores=7, gpus=1, retries=1)),
            stage("misfit", *(task(f"station-{i}", cores=7, command="./misfit") for i in range(12))),
            stage("adjoint", task("solver", ranks=8, cores=7, gpus=1)),
        )
        for number in range(1, 29)
    ]

    def fate(task):
        name, event = task.stage.spec.name, task.stage.pipeline.name
        usual, busy, memory = {
            "mesh": (110, 27, 2100),
            "forward": (520, 30, 9400),
            "misfit": (95, 1, 610),
            "adjoint": (400, 15, 9900),
        }[name]
        seconds = usual * chance.uniform(0.7, 1.35)
        if name == "forward" and event == "event-09" and task.attempts == 1:
            return Fate(0.6 * seconds, Cause("signal", "it got SIGBUS", 11, task.layout.node_of(11)))
        if name == "adjoint" and event in ("event-04", "event-17"):
            cause = Cause("exit", "the command exited with code 1", 3, task.layout.node_of(3))
            return Fate(
                0.8 * seconds, cause, stderr="step 8200: max norm 4.1e+11\nthe solution blew up; lower DT\n"
            )
        return Fate(seconds, usage=Usage(busy * seconds * chance.uniform(0.95, 1), memory))

    node = load_machine("ornl.frontier").node.topology().at_smt(1)
    nodes = {f"frontier{number:05}": node for number in range(4417, 4433)}
    job, began = JobRequest("slurm", "events", len(nodes), 120), time.time() - 9000
    played = Simulation(events, fate, "events", began, home, resource="ornl.frontier", job=job)
    return played.start(nodes, start_up=38, walltime=7200, queue=2460).run()


def report(scratch: Path) -> None:
    file = scratch / "report.html"
    file.write_text(page.render(campaign(scratch).observer(), time.time()))
    browser = Browser(scratch / "profile")
    try:
        browser.open(file)
        browser.resize(1240, round(browser.value("byId('tasks').offsetTop")) - 8)
        browser.settle()
        shot = Image.open(io.BytesIO(browser.driver.get_screenshot_as_png()))
    finally:
        browser.driver.quit()
    shot.convert("RGB").save(HERE / "report.png", optimize=True)


def plan(scratch: Path) -> None:
    (scratch / "events.yaml").write_text(STUDY)
    text = subprocess.check_output(
        [sys.executable, "-m", "ensemble", "plan", "events.yaml"],
        cwd=scratch,
        env=os.environ | {"FORCE_COLOR": "1"},
        text=True,
    )
    # The batch script and the launch are mostly this computer's paths.
    parts = [part for part in text.strip().split("\n\n") if not re.match("Batch script|Launch of|  ", part)]
    parts.insert(2, "[the batch script and the launch command]")
    (HERE / "plan.svg").write_text(as_svg(["$ ensemble plan events.yaml", *"\n\n".join(parts).splitlines()]))


def as_svg(lines: list[str]) -> str:
    """Each piece of text is given its width, so that the columns line up in any font."""
    width, height, shapes = 8.4, 19, []
    for row, line in enumerate(lines):
        column, top = 0, 14 + row * height
        for colour, coloured, plain in re.findall(r"\x1b\[38;5;16;48;5;(\d+)m(.*?)\x1b\[0m|([^\x1b]+)", line):
            text, left, ink = coloured or plain, 18 + column * width, "#000" if colour else "#dde3ea"
            if colour:
                shapes.append(
                    f'<rect x="{left + (3 if text[0] == " " else 0):.1f}" y="{top + 1}" '
                    f'width="{len(text) * width + 0.4:.1f}" height="{height - 2}" fill="{xterm(int(colour))}"/>'
                )
            for word in re.finditer(r"\S+(?: \S+)*", text):
                shapes.append(
                    f'<text x="{left + word.start() * width:.1f}" y="{top + 14}" '
                    f'textLength="{len(word[0]) * width:.1f}" fill="{ink}">{escape(word[0])}</text>'
                )
            column += len(text)
    size = f'width="{36 + 80 * width:.0f}" height="{28 + len(lines) * height}"'
    font = 'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font} shape-rendering="crispEdges">'
    return "\n".join(
        [head, f'<rect {size} rx="8" shape-rendering="auto" fill="#191d24"/>', *shapes, "</svg>\n"]
    )


def xterm(number: int) -> str:
    levels = (0, 95, 135, 175, 215, 255)
    return "#" + bytes(levels[(number - 16) // base % 6] for base in (36, 6, 1)).hex()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        plan(Path(directory))
        report(Path(directory))
