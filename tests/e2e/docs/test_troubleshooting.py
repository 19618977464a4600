"""The messages on the troubleshooting page are those that the product prints."""

import ast
import re

from tests.support import manual, product

PAGE = "troubleshooting.md"
FRONTIER = "resource: {resource: ornl.frontier, project: ABC123, walltime: %s}\n"
MISTAKES = [
    "tasks:\n  - command: ./md\n    gpu_per_rank: 1\n",
    "tasks:\n  - command: ./md\n    name: {{T}}\n",
    FRONTIER % 60 + "tasks:\n  - {name: md, command: ./md, gpus_per_rank: 16}\n",
    FRONTIER % "12h" + "tasks:\n  - {name: md, command: ./md}\n",
]
PITFALLS = (
    FRONTIER % 60
    + """tasks:
  - {name: md, command: srun ./md, ranks: 4}
  - {name: solve, command: ./solver > run.out, ranks: 4}
"""
)
FAILURES = r"""
tasks:
  - {name: md, command: my_solver}
  - {name: fit, command: sort input.dat}
  - {name: prepare, command: 'true', pre_exec: [mkdir out, mkdir out]}
  - {name: mesh, command: 'true', link_input_data: [mesh.dat]}
  - {name: relax, command: 'true', creates: [final.data]}
  - {name: sample, command: sleep 100, timeout: 1}
  - {name: score, command: echo Energy 1, results: {energy: 'energy (\S+)'}}
"""


def test_each_sample_is_printed(monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    answers = [product.ensemble("plan", product.write(text, "study.yaml"), status=2) for text in MISTAKES]
    answers.append(product.ensemble("plan", product.write(PITFALLS, "study.yaml")))
    answers += [product.run(FAILURES, status=1), product.ensemble("results", "last")]
    printed = "".join(answer.stdout + answer.stderr for answer in answers)
    for block in manual.blocks(PAGE):
        manual.assert_sample(PAGE, block.text, printed, ["node1"])


def test_each_quoted_message_is_in_the_source():
    """These take a site or a fault to provoke, which the tests of their subjects do."""
    quoted = re.findall(r'^\| "(.*?)" \|', manual.prose(PAGE), re.MULTILINE)
    sources = (path.read_text() for path in (product.ROOT / "ensemble").rglob("*.py"))
    # Parsing joins a message that is split over lines. It is slow, so most files are left out.
    likely = (text for text in sources if any(message[:12] in text for message in quoted))
    nodes = (node for text in likely for node in ast.walk(ast.parse(text)))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert quoted and [message for message in quoted if message not in texts] == []
