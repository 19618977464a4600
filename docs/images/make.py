"""Makes the picture of a plan beside this file: `python -m docs.images.make`, from the root."""

import os
import re
import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path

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
