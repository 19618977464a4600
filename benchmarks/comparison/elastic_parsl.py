"""Parsl's elastic blocks on Slurm, for `elastic.py`. It is run as a script, in Parsl's own environment."""

import json
import sys
from pathlib import Path


def sleep(seconds: int, inputs: tuple[object, ...] = ()) -> int:
    import subprocess

    subprocess.run(["sleep", str(seconds)], check=True)
    return 1


def main(burst: list[int], chain: list[int], nodes: int, jobs: int, slots: int, is_tuned: bool) -> None:
    import parsl
    from parsl.executors import HighThroughputExecutor
    from parsl.executors.high_throughput.manager_selector import BlockIdManagerSelector
    from parsl.launchers import SimpleLauncher, SrunLauncher
    from parsl.logconfigs.noop import NoopLogging
    from parsl.providers import SlurmProvider

    provider = SlurmProvider(
        nodes_per_block=nodes,
        init_blocks=jobs,
        min_blocks=0,
        max_blocks=jobs,
        parallelism=1,
        walltime="00:30:00",
        launcher=SrunLauncher() if nodes > 1 else SimpleLauncher(),
    )
    # This selector keeps tasks on few blocks, so that the others can be given back.
    packing = {"manager_selector": BlockIdManagerSelector()} if is_tuned else {}
    executor = HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=slots,
        cores_per_worker=0.01,  # The bed's cores are pretended.
        encrypted=False,
        provider=provider,
        **packing,
    )
    # By default Parsl looks every 5 s, and gives a block back after 120 s.
    haste = {"strategy_period": 0.5, "max_idletime": 1} if is_tuned else {}
    config = parsl.Config(
        executors=[executor],
        strategy="htex_auto_scale",
        initialize_logging=NoopLogging(),
        usage_tracking=0,
        **haste,
    )
    app = parsl.python_app(sleep)
    with parsl.load(config):
        last = futures = [app(seconds) for seconds in burst]
        for seconds in chain:
            last = [app(seconds, inputs=last)]
            futures = futures + last
        Path("done").write_text(str(sum(future.result() for future in futures)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
