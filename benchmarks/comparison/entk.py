"""RADICAL-EnTK on `local.localhost`, without profiles, logs or reports."""

import json
from pathlib import Path

from comparison.contender import PythonPeer
from comparison.work import Work, announce, received


class EnTK(PythonPeer):
    name = "entk"
    distribution = "radical.entk"
    task_directories = "radical.pilot.sandbox/*/pilot.*/task.*"

    def setups(self, work: Work) -> tuple[str, ...]:
        return ("default",) if work.files else ()  # It always makes sandboxes.

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        # Left alone, it pretends that the machine has eight cores, whatever `cpus` says.
        configs = directory / ".radical/pilot/configs"
        configs.mkdir(parents=True)
        (configs / "resource_local.json").write_text(
            json.dumps({"localhost": {"cores_per_node": work.slots}})
        )
        return super().command(work, setup, directory)

    def variables(self) -> dict[str, str]:
        return super().variables() | {
            "RADICAL_UTILS_NTPHOST": "",  # Otherwise it asks a public time server.
            "RADICAL_PROFILE": "FALSE",
            "RADICAL_REPORT": "FALSE",
            "RADICAL_LOG_LVL": "OFF",
        }

    def count_files(self, work: Work, directory: Path) -> int:
        sandboxes = list(directory.glob(f"{self.task_directories}/"))
        return sum((path / f"{path.name}.{kind}").exists() for path in sandboxes for kind in ("out", "err"))


def main(work: Work, setup: str) -> None:
    from radical.entk import AppManager, Pipeline, Stage, Task

    steps = [work.pre_exec] if work.pre_exec else []
    tasks = [Task({"executable": work.command, "pre_exec": list(steps)}) for _ in range(work.tasks)]
    pipeline = Pipeline()
    for group in [[task] for task in tasks] if work.chain else [tasks]:
        stage = Stage()
        stage.add_tasks(group)
        pipeline.add_stages(stage)
    manager = AppManager()
    manager.resource_desc = {"resource": "local.localhost", "walltime": 600, "cpus": work.slots}
    manager.workflow = [pipeline]
    manager.run()
    announce(sum(task.state == "DONE" for task in tasks))


if __name__ == "__main__":
    main(*received())
