"""Fills in what the pilot has left out of its orders for tasks of one rank."""

from typing import Any

from ensemble.worker.protocol import PlaceMessage, Run, RunCommand


class RunOrders:
    """Remembers the form of the last order, and all places. So it has to see each `Run`, in their order."""

    def __init__(self) -> None:
        self._form: dict[str, Any] = {}
        self._places: dict[int | None, PlaceMessage | None] = {None: None}

    def complete(self, run: Run) -> RunCommand:
        form, uid = self._form, run["uid"]
        if "form" in run:
            form.update(run.pop("form"))
        if "new_place" in run:
            self._places[run["place"]] = run.pop("new_place")
        sandbox, stdout, stderr = form["shared"], "", ""
        if form["record"]:
            sandbox = f"{sandbox}/{uid}"
            stdout, stderr = f"{sandbox}/{uid}.out", f"{sandbox}/{uid}.err"
        order: Any = {
            "attempt": 1,
            "argv": [],
            "text": "",
            "environment": {},
            "sandbox": sandbox,
            "workdir": "",
            "private": "",
            "stdout": stdout,
            "stderr": stderr,
            **run,
            "path": f"{form['stage_path']}/{run['name'] or uid}",
            "name": f"{uid},{run['name'] or 'None'},{form['stage_name']}",
            "record": form["record"],
            "task_class": form["task_class"],
            "place": self._places[run["place"]],
        }
        if "command" in order:
            order["script"] = form["frame"], form["steps"], order.pop("command")
            order["has_more_to_do"], order["ignores_term"] = form["has_more_to_do"], form["ignores_term"]
        complete: RunCommand = order
        return complete
