"""Parsl's HighThroughputExecutor, with one local block and no logs, encryption or usage tracking."""

from comparison.contender import PythonPeer
from comparison.work import Work, announce, received, run_task, task_options


class Parsl(PythonPeer):
    name = distribution = "parsl"


def main(work: Work, setup: str) -> None:
    import parsl
    from parsl.executors import HighThroughputExecutor
    from parsl.launchers import SimpleLauncher
    from parsl.logconfigs.noop import NoopLogging
    from parsl.providers import LocalProvider

    executor = HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=work.slots,
        cores_per_worker=0.01,  # The slots decide, not the number of cores.
        prefetch_capacity=32 * work.slots,
        encrypted=False,
        provider=LocalProvider(launcher=SimpleLauncher(), init_blocks=1, min_blocks=1, max_blocks=1),
    )
    config = parsl.Config(
        executors=[executor],
        strategy="none",
        strategy_period=0.05,  # The first block waits for one period, by default 5 s.
        initialize_logging=NoopLogging(),
        usage_tracking=0,
    )
    # A bash_app would start a shell for every task, and costs more where the task needs one.
    app = parsl.python_app(run_task)
    with parsl.load(config):
        futures = []
        for number in range(work.tasks):
            previous = futures[-1:] if work.chain else []
            futures.append(app(number, *previous, **task_options(work)))
        announce(sum(future.result() for future in futures))


if __name__ == "__main__":
    main(*received())
