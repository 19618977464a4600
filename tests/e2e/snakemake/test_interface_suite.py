"""The tests that Snakemake offers to the authors of executors. Its others need an S3 server."""

from snakemake.common import tests

from snakemake_executor_plugin_ensemble import ExecutorSettings


class TestWorkflows(tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "ensemble"

    def get_executor_settings(self):
        return ExecutorSettings(cpus=2)
