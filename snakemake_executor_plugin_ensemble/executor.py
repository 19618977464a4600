"""Implements Snakemake's interface for executors. The work is left to `dispatch`, which is imported on first use."""

import sys
from shlex import quote
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import ExecMode


class Executor(RealExecutor):
    """Runs each job as a task. It is no `RemoteExecutor`, since that would poll for what futures tell at once."""

    def __post_init__(self) -> None:
        from snakemake import __version__

        if not __version__.startswith("9."):
            raise WorkflowError(
                f"--executor ensemble needs Snakemake 9, and this is {__version__}. "
                "Install it with: pip install 'hpc-ensemble[snakemake]'"
            )
        from snakemake_executor_plugin_ensemble.dispatch import Dispatcher

        self._dispatcher = Dispatcher(self)

    def run_job(self, job: Any) -> None:
        self._dispatcher.submit(job)

    def shutdown(self) -> None:
        self._dispatcher.close()

    def cancel(self) -> None:
        self._dispatcher.close(by_user=isinstance(sys.exc_info()[1], KeyboardInterrupt))

    # The rest shapes the command by which a job's own Snakemake is started on its node.

    @property
    def cores(self) -> int | None:
        cores: int | None = self.workflow.resource_settings.cores
        return None if cores == sys.maxsize else cores

    def get_job_args(self, job: Any, **_: object) -> str:
        # With `all`, it would count the CPUs that it is pinned to, and could lower the rule's threads.
        return str(super().get_job_args(job, cores=self.cores or max(1, job.threads)))

    def get_job_exec_prefix(self, job: Any) -> str:
        return f"cd {quote(str(self.workflow.workdir_init))}"

    def get_python_executable(self) -> str:
        return quote(sys.executable)

    def get_exec_mode(self) -> Any:
        return ExecMode.REMOTE
