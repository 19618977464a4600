"""Newton's method for the square root of 2, one task a step, until it has converged."""

import sys
from pathlib import Path

from ensemble import AppManager, Pipeline, Stage, Task

STEP = "import sys; x = float(sys.argv[1]); print((x + 2 / x) / 2)"
pipeline = Pipeline("newton")


def add_step(guess):
    task = Task(executable=sys.executable, arguments=["-c", STEP, guess], stdout="x")

    def decide():
        better = float(Path(task.path, "x").read_text())
        if abs(better - guess) > 1e-9:
            add_step(better)
        else:
            print(f"{better:.12f} after {len(pipeline.stages)} steps")

    pipeline.add_stages(Stage(tasks=task, post_exec=decide))


add_step(10.0)
manager = AppManager(on_failure="abort")
manager.workflow = [pipeline]
manager.run()
