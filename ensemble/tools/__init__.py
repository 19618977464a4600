"""Provides EnTK's tools: the provenance graph that annotations describe, and the names of its Darshan helpers."""

from ensemble.tools.darshan import annotate_task_with_darshan, cache_darshan_env, enable_darshan, with_darshan
from ensemble.tools.provenance import extract_provenance_graph, get_provenance_graph

__all__ = [
    "annotate_task_with_darshan",
    "cache_darshan_env",
    "enable_darshan",
    "extract_provenance_graph",
    "get_provenance_graph",
    "with_darshan",
]
