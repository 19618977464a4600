"""Runs a Snakefile's jobs as Ensemble's tasks, for `snakemake --executor ensemble`.

Every Snakemake from version 8 on imports this package as it starts, whichever executor it is to use. So these imports
lead only to what all those versions have, and to nothing of Ensemble.
"""

from snakemake_executor_plugin_ensemble.executor import Executor
from snakemake_executor_plugin_ensemble.settings import ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
