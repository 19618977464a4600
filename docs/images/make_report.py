"""Makes the picture of a report beside this file: `python -m docs.images.make_report`, from the root.

It runs LAMMPS on two nodes of the Slurm test bed, so it needs what the tests do. The time step is too long for the
hottest and densest cases, of which some fail. Given a directory, it keeps the study there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import testbed
from tests.support.browser import Browser

HERE = Path(__file__).absolute().parent
STUDY = """\
name: fluid
incremental: true
resource: {resource: generic.slurm, nodes: 2, walltime: 20, mpi: pmix}
tasks:
  - name: "md-{{density}}-{{T}}-{{seed}}"
    sweep:
      density: &densities [0.5, 0.7, 0.9]
      T: &temperatures [1.0, 1.5, 2.0, 3.0, 4.0]
      seed: {from: 1, to: 3}
      steps: [500]
    templates: [in.fluid]
    command: lmp -in in.fluid
    mpi: true
    results:
      energy: '^mean energy (\\S+)'
      pressure: '^mean pressure (\\S+)'
  - name: reference
    sweep: {density: [0.7], T: [1.0], seed: [1], steps: [9000]}
    templates: [in.fluid]
    command: lmp -in in.fluid
    mpi: true
  - name: "mean-{{density}}-{{T}}"
    sweep: {density: *densities, T: *temperatures}
    after: "md-{{density}}-{{T}}-*"
    command: python3 {{here}}/mean.py "$ENSEMBLE_AFTER" energy pressure > mean.json
    results: mean.json
"""


def run_study(folder: Path) -> Path:
    shutil.copytree(HERE.parent.parent / "examples/campaign", folder, dirs_exist_ok=True)
    (folder / "fluid.yaml").write_text(STUDY)
    deck = folder / "in.fluid"
    deck.write_text(deck.read_text().replace("thermo  ", "timestep      0.0138\nthermo  "))
    with testbed.started("2") as bed:
        for command in (["run", "fluid.yaml"], ["report", "last", "-o", "report.html"]):
            subprocess.run(
                [sys.executable, "-m", "ensemble", *command],
                cwd=folder,
                env=os.environ | bed.variables,
                check=False,
            )
    return folder / "report.html"


def photograph(page: Path) -> None:
    browser = Browser(page.with_name("profile"))
    try:
        browser.open(page)
        browser.resize(1240, round(browser.value("byId('result-table').offsetTop")))
        browser.settle()
        (HERE / "report.png").write_bytes(browser.driver.get_screenshot_as_png())
    finally:
        browser.driver.quit()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        photograph(run_study(Path(sys.argv[1] if sys.argv[1:] else directory).absolute()))
