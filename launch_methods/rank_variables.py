"""Names the variables that tell a rank about its session, its task and its place.

The worker and the runner of functions cannot import this module, so the pilot sends them the names.
"""

NAMES: dict[str, tuple[str, ...]] = {
    # Of the session.
    "session": ("RP_SESSION_ID",),
    "session_directory": ("ENSEMBLE_SESSION", "RP_SESSION_SANDBOX"),
    "sessions_directory": ("RP_RESOURCE_SANDBOX",),
    "shared": ("ENSEMBLE_SHARED", "RP_PILOT_SANDBOX", "RP_PILOT_STAGING"),
    "resource": ("RP_RESOURCE",),
    "pilot": ("RP_PILOT_ID",),
    "deadline": ("ENSEMBLE_DEADLINE",),
    "deadline_file": ("ENSEMBLE_DEADLINE_FILE",),
    # Of the task.
    "path": ("ENSEMBLE_TASK",),
    "attempt": ("ENSEMBLE_ATTEMPT",),
    "uid": ("RP_TASK_ID", "RP_UNIT_ID"),
    "name": ("RP_TASK_NAME", "RP_UNIT_NAME"),
    "sandbox": ("ENSEMBLE_SANDBOX", "RP_TASK_SANDBOX"),
    "after": ("ENSEMBLE_AFTER",),
    "ranks": ("ENSEMBLE_RANKS", "RP_RANKS"),
    "cores_per_rank": ("RP_CORES_PER_RANK",),
    "gpus_per_rank": ("RP_GPUS_PER_RANK",),
    # Of the rank and its place.
    "rank": ("ENSEMBLE_RANK", "RP_RANK"),
    "local_rank": ("ENSEMBLE_LOCAL_RANK",),
    "node": ("ENSEMBLE_NODE",),
    "scratch": ("NODE_LFS_PATH", "RP_TMP"),
    "cpus": ("ENSEMBLE_CPUS",),
    "gpus": ("ENSEMBLE_GPUS",),
    "threads": ("OMP_NUM_THREADS",),
}
"""The variables that hold each fact: Ensemble's own first, if there is one, and then RADICAL-Pilot's."""


def name_of(fact: str) -> str:
    """Returns the variable from which Ensemble itself reads a fact, which is a key of `NAMES`."""
    return NAMES[fact][0]
