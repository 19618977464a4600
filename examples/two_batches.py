"""A coarse search, and then a fine one around its best point, without a second wait in the queue."""

import sys
from pathlib import Path

from ensemble import AppManager, Pipeline, Stage, Task

SCORE = "import sys; print((float(sys.argv[1]) - 3.3) ** 2)"
manager = AppManager(autoterminate=False, on_failure="abort")


def best_of(name, points):
    tasks = {x: Task(executable=sys.executable, arguments=["-c", SCORE, x], stdout="score") for x in points}
    manager.workflow = [Pipeline(name, Stage(tasks=list(tasks.values())))]
    manager.run()
    return min(points, key=lambda x: float(Path(tasks[x].path, "score").read_text()))


coarse = best_of("coarse", range(6))
fine = best_of("fine", [coarse + step / 10 for step in range(-5, 6)])
manager.terminate()
print(f"the minimum is near {fine:.1f}")
