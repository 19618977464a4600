"""YAML studies, run by the product."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import need
from tests.support.yaml_reading import HOSTILE

VALUES = [HOSTILE, ">", "$HOME", "", "two\nlines\n", "007"]


def test_a_value_arrives_as_exactly_its_text_and_is_never_executed():
    def show(step):
        return f"""printf '%s\\0' {{{{v}}}} "{{{{v}}}}" '{{{{v}}}}' > {step}"""

    steps = ("pre_launch", "pre_exec", "post_exec", "post_launch")
    task = {
        "sweep": {"v": VALUES},
        "environment": {"A": "{{v}}"},
        "prefix": "env B={{v}}",
        "command": """C={{v}} sh -c 'printf "%s\\0" "$A" "$B" "$C" "$@"' sh {{v}} "{{v}}" """,
        "arguments": ["{{v}}", "<{{v}}>"],
    }
    product.run({"tasks": [task | {step: show(step) for step in steps}]})
    for value, ran in zip(VALUES, product.inspect()["tasks"], strict=True):
        assert product.output(ran).split("\0")[:-1] == [value] * 6 + [f"<{value}>"]
        for step in steps:
            assert Path(ran["sandbox"], step).read_text() == f"{value}\0" * 3
    assert list(Path().rglob("x")) == []


def test_files_travel_from_beside_the_yaml_file_through_a_gather_and_back():
    Path("study/bin").mkdir(parents=True)
    Path("study/cases.csv").write_text(f'case\none\n"{HOSTILE.replace(chr(34), chr(34) * 2)}"\n')
    Path("study/head.txt").write_text("head\n")
    Path("study/bin/echo-1").symlink_to(shutil.which("echo"))
    source = """
        variables: {version: 1}
        shared_data: head.txt
        outputs: ["{{sandbox:make/*}}/result > logs/{{case}}.log", "{{sandbox:gather/all}}/all.txt"]
        stages:
          - name: make
            tasks:
              - sweep: {file: cases.csv}
                command: bin/echo-{{version}} {{case}} | tee result
          - name: gather
            tasks:
              - name: all
                link_input_data: [$SHARED/head.txt, "{{sandbox:make/*}}/STDOUT > {{case}}.out"]
                command: cat head.txt {{sandbox:make/*}}/result one.out > all.txt
    """
    product.ensemble("run", product.write(source, "study/run.yaml"))
    assert Path("study/all.txt").read_text() == f"head\none\n{HOSTILE}\none\n"
    assert Path(f"study/logs/{HOSTILE}.log").read_text() == f"{HOSTILE}\n"


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_the_melt_gives_the_energies_of_lammps_by_hand(launcher, request):
    need("lmp", "mpirun")
    shutil.copytree(product.ROOT / "examples/melt", "melt")
    if launcher == "srun":
        request.getfixturevalue("slurm")
        text = Path("melt/melt.yaml").read_text()
        advised = re.search(r"On a Slurm cluster: (.*)", text)[1]
        Path("melt/melt.yaml").write_text(re.sub(r"(?m)^resource: .*", advised, text))
    product.ensemble("run", "melt/melt.yaml")
    rows, tasks = Path("melt/energies.txt").read_text().splitlines()[1:], product.tasks()
    for row, temperature in zip(rows, ("0.5", "1.5", "3.0"), strict=True):
        lammps = ["lmp", "-in", "melt/in.melt", "-var", "T", temperature]
        subprocess.run(["mpirun", "--oversubscribe", "-n", "2", *lammps], check=True, capture_output=True)
        assert list(map(float, row.split())) == list(map(float, Path("energy.txt").read_text().split()))
        task = tasks[f"T={temperature}"]
        assert "on 2 procs" in product.output(task)
        assert f"exec {launcher}" in Path(task["sandbox"], f"{task['uid']}.launch.sh").read_text()


def test_a_padded_range_in_a_run():
    product.run("""
        tasks:
          - sweep: {n: {from: 007, to: 012}}
            command: echo $((1000 + {{n}})) > $SHARED/{{n}}.txt
    """)
    written = {file.stem: int(file.read_text()) for file in Path().glob("sessions/*/**/0*.txt")}
    assert written == {f"{n:03}": 1000 + n for n in range(7, 13)}
