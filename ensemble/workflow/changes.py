"""Tells a run which of its pipelines the script has touched. The objects themselves hold no link to the run."""

watchers: dict[str | None, set[str]] = {}
"""By the uid of a pipeline that is being run: where to note it."""


def touch(pipeline: str | None) -> None:
    if pipeline is not None and (touched := watchers.get(pipeline)) is not None:
        touched.add(pipeline)
