"""Finds out which of the options that Ensemble adds to a job's header the site refuses."""

import re
from collections.abc import Sequence
from pathlib import Path

from ensemble.batch import refusals
from ensemble.batch.base import DryRun
from ensemble.batch.registry import SYSTEMS
from ensemble.client.doctor import mends
from ensemble.client.doctor.mends import Attempt, Change
from ensemble.model.job import JobRequest
from ensemble.views.doctor import Finding
from resource_configs.own_options import concerned, value_of

SUBJECT = "header"
_TRY_A_JOB = "--probe tries the header with a real job."


def verdict(title: str, answer: DryRun) -> Finding:
    """Returns what a dry run shows about a header, where no change to Ensemble's options is called for."""
    if answer.verdict == "taken":
        text = f"it passes {title}'s dry run. Only --probe shows whether a limit keeps the job from starting"
        return Finding("ok", SUBJECT, text)
    if answer.verdict == "unclear":
        said = f"the answer was:\n{answer.words}" if answer.words else "there was no answer"
        return Finding(
            "warn", SUBJECT, f"{title} did not confirm that it would take the job; {said}", _TRY_A_JOB
        )
    if re.search(r"test.only|dry.run", answer.words, re.IGNORECASE):
        text = f"it could not be tried without a job, as the site refuses the dry run:\n{answer.words}"
        return Finding("warn", SUBJECT, text, _TRY_A_JOB)
    text = f"{title} would not take the job now, with or without Ensemble's own options:\n{answer.words}"
    if re.search(r"\b(account|project)s?\b|(?<![\w-])-A\b", answer.words, re.IGNORECASE):
        remedy = "Name an account that may use this queue with --project, and in a run with `project`."
    else:
        remedy = f"Check --project, --queue, --nodes and --batch-option. If they are right, {_TRY_A_JOB}"
    return Finding("warn", SUBJECT, text, remedy)


class Header:
    """The header of a job that the site has refused, or does not start."""

    def __init__(self, request: JobRequest, log: Path) -> None:
        self._system = system = SYSTEMS[request.system]
        names = refusals.optional_names(request.system)
        own = [option for option in system.all_options(request, log) if option not in request.users_options]
        self._options = {
            name: option for option in own for name in names if value_of(option, name) is not None
        }

    def mend_by_submitting(self, words: str, submit: Attempt) -> list[Change]:
        """Returns the changes with which the job has been taken. Only refusals come before that, so it is one job."""
        return mends.search(words, self.suspects, self._changes(list(self._options)), submit)

    def mend_by_dry_runs(self, words: str, dry_run: Attempt) -> list[Change]:
        """Returns the fewest changes with which the site would take the job, whatever its words."""
        found = self.mend_by_submitting(words, dry_run)
        bare = [mends.replacing("batch", name) for name in self._options]
        if not found and dry_run(bare) is None:
            found = bare
        return mends.needed(found, dry_run)

    def finding(self, words: str, changes: Sequence[Change]) -> Finding:
        replaced = mends.merged(changes)["batch"]["replace_options"]
        culprits = " and ".join(f"`{self._options[name]}`" for name in replaced)
        text = f"{self._system.title} refuses {culprits}, which Ensemble adds:\n{words}"
        return Finding(
            "FAIL", SUBJECT, text, "It takes the job with the machine file below.", mends.merged(changes)
        )

    def suspects(self, words: str) -> list[Change]:
        """Returns the changes to those options that the site's words point to."""
        return self._changes(list(concerned(words, self._options.values(), self._options)))

    def _changes(self, names: Sequence[str]) -> list[Change]:
        """Returns for each option first what would do its work in another way, and then its removal."""
        return [
            mends.replacing("batch", name, text)
            for name in names
            for text in (*_alternatives(name, self._options[name]), None)
        ]


def _alternatives(name: str, option: str) -> list[str]:
    value = value_of(option, name) or ""
    if name == "--gres":
        return [f"--gpus-per-node={value.removeprefix('gpu:')}"]
    return {"--gpus-per-node": ["--gres=gpu:{value}"], "-v": ["-V"]}.get(name, [])
