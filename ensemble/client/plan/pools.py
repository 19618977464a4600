"""Works out, for the plan of a session with pools, which tasks each pool may get and which jobs come first."""

from collections.abc import Set
from dataclasses import replace

from msgspec import structs

from ensemble.coordinator.core.decisions import CoordinatorCore
from ensemble.coordinator.core.policy import Policy
from ensemble.journal.records import GroupsDefined, JobRequested, PipelineAdded, PoolsDefined
from ensemble.journal.state import SessionState
from ensemble.session.config import Config
from ensemble.views.planned import PlannedJob
from ensemble.workflow.compile import Workflow


def first_jobs(workflow: Workflow, config: Config) -> list[PlannedJob]:
    """Returns the jobs that the coordinator's own core requests before any task has run."""
    added = (PipelineAdded(0, pipeline) for pipeline in workflow.pipelines)
    state = SessionState([GroupsDefined(0, workflow.groups), *added, PoolsDefined(0, config.pools)])
    policy = Policy(config.on_failure, config.idle_seconds, keeps_open=config.keeps_open)
    records = CoordinatorCore(state, policy, "").step(0, [])
    return [
        PlannedJob(each.pool, each.size) for each in records if isinstance(each, JobRequested) and each.size
    ]


def part_of(workflow: Workflow, uids: Set[str]) -> Workflow:
    """Returns the workflow with only these tasks, which wait for none of the others."""
    pipelines = []
    for pipeline in workflow.pipelines:
        stages = []
        for stage in pipeline.stages:
            if tasks := tuple(
                structs.replace(task, at_least=None) for task in stage.tasks if task.uid in uids
            ):
                stages.append(structs.replace(stage, tasks=tasks))
        if stages:
            pipelines.append(structs.replace(pipeline, stages=tuple(stages)))
    return replace(workflow, pipelines=pipelines)
