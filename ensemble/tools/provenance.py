"""Builds the provenance graph: a workflow's annotations, by the uids of pipeline, stage and task."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from ensemble.exceptions import EnTKTypeError, EnTKValueError, Refused
from ensemble.journal.reader import JournalReader
from ensemble.session import store
from ensemble.workflow.annotations import KEYS, Annotations
from ensemble.workflow.objects import in_order
from ensemble.workflow.pipeline import Pipeline

Graph = dict[str, dict[str, dict[str, dict[str, list[str]]]]]
_File = str | os.PathLike[str]


def get_provenance_graph(pipelines: Pipeline | Iterable[Pipeline], output_file: _File | None = None) -> Graph:
    """Returns the graph of the script's own objects, before or after the run, and saves it if asked to."""
    members = list(pipelines) if isinstance(pipelines, Iterable) else [pipelines]
    if not all(isinstance(member, Pipeline) for member in members):
        raise EnTKTypeError(f"get_provenance_graph takes a Pipeline or a list of them, not {pipelines!r}.")
    graph = {
        pipeline.uid: {
            stage.uid: {task.uid: Annotations(task.annotations).as_dict() for task in in_order(stage.tasks)}
            for stage in pipeline.stages
        }
        for pipeline in in_order(members)
    }
    return _saved(graph, output_file)


def extract_provenance_graph(session_json: _File, output_file: _File | None = None) -> Graph:
    """Returns the graph of a stored session, and saves it if asked to.

    `session_json` is the session's path, name or `sid`, or its session.json; or the file of a RADICAL-Pilot
    session.
    """
    path = Path(session_json)
    if os.path.isfile(path) and path.name != "session.json":
        return _saved(_of_radical_pilot(path), output_file)
    # Scripts build the name of the file from the sid.
    is_file_name = path.suffix == ".json" and not os.path.isdir(path)
    if path.name == "session.json":
        name = str(path.parent)
    elif is_file_name:
        name = path.stem
    else:
        name = str(path)
    graph: Graph = {}
    for task in JournalReader(store.find(name).directory).replay().tasks.values():
        if not (pipeline := task.stage.pipeline.spec).services:
            annotations = Annotations(dict(zip(KEYS, task.spec.annotations, strict=False)))
            stage = graph.setdefault(pipeline.uid, {}).setdefault(task.stage.spec.uid, {})
            stage[task.spec.uid] = annotations.as_dict()
    return _saved(graph, output_file)


def _of_radical_pilot(path: Path) -> Graph:
    graph: Graph = {}
    try:
        for task in json.loads(path.read_bytes())["task"]:
            uid, stage, pipeline = task["name"].split(",")[::2]
            annotations = Annotations((task["description"].get("metadata") or {}).get("data"))
            graph.setdefault(pipeline, {}).setdefault(stage, {})[uid] = annotations.as_dict()
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise EnTKValueError(
            f"{path} is not the JSON file of a session with EnTK's tasks. Give a session's directory or its sid."
        ) from None
    return graph


def _saved(graph: Graph, output_file: _File | None) -> Graph:
    if output_file:
        file = Path(os.fspath(output_file).removesuffix(".json") + ".json")
        try:
            file.write_text(json.dumps(graph, indent=2) + "\n")
        except OSError as error:
            raise Refused(f"cannot write {file}: {error.strerror}. Choose another output_file.") from None
    return graph
