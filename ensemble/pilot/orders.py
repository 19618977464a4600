"""Builds what a worker is told in order to start a task: a lone rank with its place, or a wrapper with its launch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from ensemble.journal.task_state import TaskState
from ensemble.launching import task_launch
from ensemble.model.shape import Shape
from ensemble.pilot.after_files import AfterFiles
from ensemble.pilot.core import pooled_calls
from ensemble.pilot.passed_results import PassedResults
from ensemble.session import examination, snapshot
from ensemble.session.directory import Session
from ensemble.session.private_files import private_directory
from ensemble.worker import protocol
from launch_methods import direct, environment, lone_rank, preemption
from launch_methods.base import LaunchMethod, Site
from launch_methods.launch import render_launch
from launch_methods.layout import Layout, Slot
from launch_methods.rank_variables import NAMES, name_of
from launch_methods.wrapper import writes_failure_file

_MEMORY_FILES = {
    suffix: f"/proc/self/fd/{number}"
    for suffix, number in zip(("rank.sh", "report"), protocol.MEMORY_FILES, strict=True)
}
_NO_SHELL = "", "", False, False


class _Told(msgspec.Struct, gc=False):
    """Holds what one worker remembers of the orders for lone ranks."""

    form: Mapping[str, object] = {}
    places: set[int] = set()


class _AlikeCalls:
    """Holds an order of prefetched calls, which further ones may join."""

    def __init__(self, order: protocol.RunCalls, first: TaskState) -> None:
        self.order, self._likeness = order, _likeness(first)

    def takes(self, orders: list[protocol.Order], task: TaskState) -> bool:
        is_last = bool(orders) and orders[-1] is self.order
        return is_last and self._likeness is not None and _likeness(task) == self._likeness


def _likeness(task: TaskState) -> object:
    """Returns what a call has to share with the others of its order, or None if it needs an order of its own."""
    spec, call = task.spec, task.spec.call
    if (
        call is None
        or call.in_sandbox
        or spec.sandbox
        or spec.workdir
        or spec.after
        or spec.creates
        or spec.results
    ):
        return None
    return task.stage, task.attempts, spec.name, call.context, call.function, spec.shape, spec.recipe


class Orders:
    """Builds the messages for the workers, and remembers what can be used again or has been sent already."""

    def __init__(
        self,
        session: Session,
        site: Site,
        variables: Mapping[str, str],
        after_files: AfterFiles,
        passed: PassedResults,
    ) -> None:
        self._after_files, self._passed = after_files, passed
        self._session, self._site, self._variables = session, site, variables
        self._task_classes: dict[tuple[Shape, object], int] = {}
        """A number for each class of tasks that can take each other's places."""
        self._places: dict[tuple[int, Slot, int], tuple[int, Any]] = {}
        self._form_key: object = None
        self._form: protocol.Form
        """That of the last lone rank, which is most often the next one's. It follows from `_form_key`."""
        self._told: dict[str, _Told] = defaultdict(_Told)
        self._pools_defined: set[tuple[str, int]] = set()
        self._alike_calls: _AlikeCalls | None = None
        self.pooled_gpu_nodes: set[str] = set()
        """Where an idle Python process may hold a GPU."""

    def setup(self, node: str) -> protocol.Setup:
        site = self._site
        own = environment.variables(shared=site.shared, node=node, rank="0", local_rank="0", ranks="1")
        return protocol.Setup(
            op="setup",
            variables={**self._variables, **own},
            names=NAMES,
            node=node,
            shared=site.shared,
            origin=site.origin,
            local_scratch=site.settings.local_scratch,
            log=self._session.node_log_text(node),
            notice_reach=site.notice_reach,
            reset=lone_rank.RESET,
        )

    def run(self, tag: int, task: TaskState, layout: Layout | None, worker: str) -> protocol.Run:
        """Returns the order for a task that `is_lone_rank`. Without a layout, it is prefetched.

        The order has to be sent, since the next ones leave out what it has told the worker.
        """
        spec = task.spec
        order: protocol.Run = {"op": "run", "id": tag, "uid": spec.uid, "name": spec.name, "place": None}
        form = self._add_command(order, task)
        told = self._told[worker]
        if form is not told.form:
            known = told.form
            order["form"] = {name: value for name, value in form.items() if known.get(name) != value}
            told.form = form
        if layout is not None:
            number, place = self._place(form["task_class"], task, layout)
            order["place"] = number
            if number not in told.places:
                told.places.add(number)
                order["new_place"] = place
        # A prefetched attempt is not counted yet.
        if (attempt := task.attempts + (layout is None)) != 1:
            order["attempt"] = attempt
        if spec.sandbox or spec.stdout or spec.stderr or spec.workdir:
            shared = self._site.shared
            order["private"] = private = private_directory(self._session, task)
            order["sandbox"], order["stdout"], order["stderr"] = self._paths(task, shared, private)
            order["workdir"] = spec.workdir and task.directory(shared)
        if spec.after and (after := self._after_files.path(task)):
            order["environment"] = environment.variables(after=after) | order.get("environment", {})
        if spec.creates or spec.results or spec.files:
            stdout, _ = self.outputs(task)
            if examine := examination.order_for(task, self._site.shared, stdout, origin=self._site.origin):
                order["examine"] = examine
        if task.revision:
            order["log_name"] = task.log_name
        return order

    def _add_command(self, order: protocol.Run, task: TaskState) -> protocol.Form:
        """Puts the task's command into its order, as words or as shell text. Returns its form."""
        spec, recipe = task.spec, task.spec.recipe
        if command := direct.command(recipe):
            shell = _NO_SHELL
            order["argv"] = command.argv
            if command.text:
                order["text"] = command.text
            if command.environment:
                order["environment"] = command.environment
            if command.redirection:
                order["redirection"] = command.redirection
        else:
            script = lone_rank.script(recipe, self._site, _MEMORY_FILES["report"])
            shell = script.frame, script.steps, script.has_more_to_do, script.ignores_term
            order["command"] = script.command
        traits = direct.traits(recipe)
        # Tuples compare by identity first, and the copies of a sweep share all of these.
        if (key := (task.stage, spec.shape, traits, spec.logged, shell)) != self._form_key:
            self._form_key = key
            self._form = protocol.Form(
                task_class=self._task_classes.setdefault((spec.shape, traits), len(self._task_classes)),
                shared=self._site.shared,
                stage_path=task.stage.path,
                stage_name=task_launch.entk_stage_name(task.stage),
                record=not spec.logged,
                frame=shell[0],
                steps=shell[1],
                has_more_to_do=shell[2],
                ignores_term=shell[3],
            )
        return self._form

    def outputs(self, task: TaskState) -> tuple[str, str]:
        """Returns the paths of the task's stdout and stderr. Output without one goes to the node's log."""
        return self._paths(task, self._site.shared, private_directory(self._session, task))[1:]

    def add_call(
        self, orders: list[protocol.Order], tag: int, task: TaskState, layout: Layout | None, node: str
    ) -> None:
        """Adds a call in a pooled process to the node's orders, after what its worker has to be told first.

        The task must be one that `pooled_calls.fits`. Without a layout, it is prefetched, and joins the last order
        if that differs only in the arguments.
        """
        spec, call, shared = task.spec, task.spec.call, self._site.shared
        assert call is not None, "it is a function's task"
        if self._alike_calls and not layout and self._alike_calls.takes(orders, task):
            self._alike_calls.order["calls"].append((tag, spec.uid, call.arguments))
            return
        task_class = self._task_classes.setdefault((spec.shape, spec.recipe), len(self._task_classes))
        if (node, task_class) not in self._pools_defined:
            self._pools_defined.add((node, task_class))
            argv, variables = pooled_calls.command(spec.recipe, str(self._session.directory))
            spares = f"{self._session.functions}/output/{node}"
            orders.append(
                protocol.DefinePool(
                    op="define_pool",
                    task_class=task_class,
                    argv=argv,
                    environment=snapshot.library_variables() | variables,
                    node=node,
                    shared=shared,
                    cpus_variable=name_of("cpus"),
                    gpus_variable=name_of("gpus"),
                    spares=spares,
                )
            )
        if layout and layout.runs[0].gpus:
            self.pooled_gpu_nodes.add(node)
            orders += (order for _, order in self.evictions(layout, task_class))
        sandbox = task.sandbox(shared)
        # A prefetched attempt is not counted yet.
        attempt = task.attempts + 1 if layout is None else task.attempts
        place: Any = layout and self._place(task_class, task, layout)[1]
        private = spec.sandbox and private_directory(self._session, task)
        directory = task.directory(shared) if spec.workdir else sandbox if call.in_sandbox else ""
        after = (spec.after and self._after_files.path(task)) or ""
        where = task.stage.path, spec.name, attempt, spec.sandbox and sandbox
        order: protocol.RunCalls = {
            "op": "calls",
            "task_class": task_class,
            "place": place,
            "setting": (*where, call.context, call.function, directory, private, after),
            "calls": [(tag, spec.uid, self._passed.arguments(task) if spec.after else call.arguments)],
        }
        if examine := examination.order_for(task, shared, f"{private or sandbox}/{spec.uid}.out"):
            order["examine"] = examine
        orders.append(order)
        self._alike_calls = None if layout else _AlikeCalls(order, task)

    def evictions(
        self, layout: Layout, task_class: int | None = None
    ) -> Iterator[tuple[str, protocol.Evict]]:
        """Yields, each with its node, the orders that clear the layout's GPUs of idle pooled processes."""
        for run in layout.runs:
            if not run.gpus:
                continue
            for node in self.pooled_gpu_nodes.intersection(run.nodes):
                gpus = run.gpus if task_class is None else run.slots[0].gpus
                yield node, protocol.Evict(op="evict", gpus=",".join(map(str, gpus)), task_class=task_class)

    def start(
        self, tag: int, task: TaskState, layout: Layout, method: LaunchMethod, site: Site, port: int = 0
    ) -> protocol.Start:
        """Returns the order for a task that runs under its wrapper, with the files of its launch."""
        spec, recipe = task.spec, task.spec.recipe
        variables = {**self._variables, **snapshot.library_variables()} if spec.call else self._variables
        if spec.after and (after := self._after_files.path(task)):
            variables = {**variables, **environment.variables(after=after)}
        private = private_directory(self._session, task)
        arguments = self._passed.arguments(task) if spec.call else ""
        request = task_launch.request(task, layout, site, variables, port, private, arguments)
        temporary = ""
        alone = method.single_node and layout.size == 1 and not (recipe.pre_launch or recipe.post_launch)
        if spec.logged and alone:
            request = replace(request, elsewhere=_MEMORY_FILES)
        elif spec.logged:  # Its ranks have to read their wrapper from somewhere.
            temporary = f"{self._session.directory}/launches/{task.log_name}.{task.attempts}"
            request = replace(request, directory=temporary)
        launch = render_launch(method, request, site)
        files, script = dict(launch.files), ""
        if request.elsewhere:
            script = files.pop(request.file("rank.sh"))
        sandbox, stdout, stderr = self._paths(task, site.shared, private)
        order = protocol.Start(
            op="start",
            id=tag,
            uid=spec.uid,
            sandbox=sandbox,
            private=private,
            files=files,
            script=script,
            temporary=temporary,
            argv=list(launch.argv),
            stdout=stdout,
            stderr=stderr,
            report="" if script else request.report,
            attempt=task.attempts,
            launcher=not method.single_node,
            rank_failed=request.rank_failed if writes_failure_file(method, request, site) else "",
            ignores_term=method.single_node and preemption.ignores_term(recipe, site),
        )
        if examine := examination.order_for(
            task, site.shared, stdout, from_afar=not method.single_node, origin=site.origin
        ):
            order["examine"] = examine
        if task.revision:
            order["log_name"] = task.log_name
        return order

    def _paths(self, task: TaskState, shared: str, private: str) -> tuple[str, str, str]:
        """Returns the task's directory, stdout and stderr. Output without a path goes to the node's log."""
        spec = task.spec
        if spec.logged:
            return shared, spec.stdout and task.stdout(shared), spec.stderr and task.stderr(shared)
        if spec.sandbox or spec.stdout or spec.stderr:
            return task.sandbox(shared), task.stdout(shared, private), task.stderr(shared, private)
        sandbox = f"{shared}/{spec.uid}"
        return sandbox, f"{sandbox}/{spec.uid}.out", f"{sandbox}/{spec.uid}.err"

    def _place(self, task_class: int, task: TaskState, layout: Layout) -> tuple[int, Any]:
        """Returns the number of a lone rank's place, and the place as it is sent."""
        run = layout.runs[0]
        node, slot = run.nodes[0], run.slots[0]
        key = task_class, slot, id(self._site.nodes[node])
        if (known := self._places.get(key)) is None:
            place = direct.place(task.spec.recipe, self._site, node, slot)
            place.variables.update(task_launch.size_variables(task.spec.shape))
            known = self._places[key] = len(self._places), msgspec.Raw(msgspec.json.encode(place))
        return known
