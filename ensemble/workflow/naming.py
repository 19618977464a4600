"""Says how one task names another, and what such a name stands for.

There are two spellings. EnTK's `$Pipeline_p_Stage_s_Task_t` is looked up by `references.py`, among compiled tasks.
YAML's `{{sandbox:p/s/t}}` is looked up by `yaml/sandboxes.py`, before they are compiled. Both go by this module.
"""

from typing import NamedTuple

from ensemble.model.task import TaskSpec
from launch_methods.recipe import Part, Word

OUTPUT_NAMES = ("STDOUT", "STDERR")
"""Old EnTK's names for a task's output files, which staging lists may use."""
_SHARED = Part("$ENSEMBLE_SHARED/", literal=False)


class Reference(NamedTuple):
    """Names a task by the names or uids of its pipeline, its stage and itself."""

    pipeline: str
    stage: str
    task: str

    def __str__(self) -> str:
        return f"$Pipeline_{self.pipeline}_Stage_{self.stage}_Task_{self.task}"


def readings(text: str) -> list[Reference]:
    """Returns each way to read `Pipeline_p_Stage_s_Task_t` as three names, which may have `_` in them."""
    words = text.split("_")
    if len(words) == 6:
        # EnTK checks no keyword, and its own examples misspell them.
        return [Reference(words[1], words[3], words[5])]
    stages = [i for i, word in enumerate(words) if word.lower() == "stage" and i > 1]
    tasks = [i for i, word in enumerate(words[:-1]) if word.lower() == "task"]
    return [
        Reference("_".join(words[1:i]), "_".join(words[i + 1 : j]), "_".join(words[j + 1 :]))
        for i in stages
        for j in tasks
        if j > i + 1
    ]


def may_refer(word: Word) -> bool:
    """Returns whether an argument may begin with a reference. It is a quick test, since few do."""
    if isinstance(word, str):
        return word.startswith("$") and word.count("_") >= 5
    return bool(word) and not word[0].literal and may_refer(word[0].text)


def is_too_late(position: int, own_position: int, needs_files: bool = False) -> bool:
    """Returns whether a task may not name one of its own pipeline, by the positions of their stages.

    It may point at its neighbours, but their files are not there yet.
    """
    return position >= own_position if needs_files else position > own_position


def sandbox_parts(directory: str) -> tuple[Part, ...]:
    """Returns the path of a task's sandbox as a word's parts. A relative one is in the shared directory."""
    own = Part(directory, literal=True)
    return (own,) if directory.startswith("/") else (_SHARED, own)


def output_file(task: TaskSpec, name: str) -> str:
    """Returns the file, relative to the task's sandbox, that one of `OUTPUT_NAMES` stands for."""
    if name == "STDOUT":
        return task.stdout or f"{task.uid}.out"
    return task.stderr or f"{task.uid}.err"
