import re
import sys

from tests.support import product


def test_the_example_finds_the_median():
    done = product.finish(product.start(sys.executable, product.ROOT / "examples/functions.py"))
    median, low, high = map(float, re.findall(r"\d+\.\d+", done.stdout))
    assert 9.8 < low < median < high < 10.2
    assert [task["state"] for task in product.inspect()["tasks"]] == ["DONE"] * 208
