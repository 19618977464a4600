"""Defines `ensemble doctor`, which checks a machine."""

from collections.abc import Iterable
from pathlib import Path
from shlex import quote
from typing import Any

import click

from ensemble.cli.examples import examples
from ensemble.exceptions import EXIT_INCOMPLETE, Refused


@click.command(
    epilog=examples(
        "ensemble doctor", "ensemble doctor --probe --project ABC123 --queue debug --write cluster.yaml"
    )
)
@click.argument("name", required=False)
@click.option(
    "--probe", is_flag=True, help="Also run a short job, and try fixes for any problem that it finds."
)
@click.option(
    "--write", "file", type=click.Path(path_type=Path), help="Write a first machine file to this new path."
)
@click.option("--project", help="The project that pays for the probe.")
@click.option("--queue", help="The queue or partition.")
@click.option("--nodes", type=int, help="The number of nodes for the probe.  [default: 2, if there are two]")
@click.option("--walltime", metavar="MINUTES", default="5", show_default=True, help="The probe's walltime.")
@click.option("--smt", type=int, help="The probe's SMT level.")
@click.option("--launch-method", help="Use this launcher in place of the machine's own.")
@click.option(
    "--launcher-command", metavar="PROGRAM", help="The launcher's program, if it has an unusual name."
)
@click.option("--mpi", metavar="PLUGIN", help="srun's MPI plugin, such as pmix or pmi2.")
@click.option("--mpicc", metavar="PROGRAM", help="The MPI compiler.  [default: $MPICC, or mpicc]")
@click.option(
    "--batch-option", "batch_options", multiple=True, help="One more line for the probe's batch header."
)
def doctor(name: str | None, probe: bool, file: Path | None, mpicc: str | None, **resource: Any) -> int:
    """Check that runs can work on this machine.

    It checks Python, the batch system, the launcher, MPI and the directory for sessions.

    NAME is a machine's name, or the path of a machine file. The default is generic.slurm where Slurm
    answers, and local.localhost elsewhere. The exit status is 1 if a check fails.
    """
    from ensemble.client.doctor import machine_file, mends
    from ensemble.client.doctor.checks import Doctor, machine_here, other_batch_system
    from ensemble.client.doctor.probe import ProbeJob
    from ensemble.views import doctor as view
    from ensemble.workflow.fields import validated
    from ensemble.workflow.resource import ResourceDescription

    findings: list[view.Finding] = []

    def show(found: Iterable[view.Finding]) -> None:
        for finding in found:
            findings.append(finding)
            click.echo(view.render(finding))

    if file:
        machine_file.check_is_new(file)
    machine, doubt = machine_here() if name is None else (name, None)
    given = {key: value for key, value in resource.items() if value not in (None, ())}
    examined = Doctor(validated(ResourceDescription, {"resource": machine, **given}, "doctor"), mpicc)
    show([doubt or view.Finding("ok", "machine", examined.machine.name)])
    show(examined.findings())
    job = ProbeJob(examined)
    # A wrong MPI is what the probe can show; without the others there would be no job, or no ranks.
    blocking_failures = view.failures([finding for finding in findings if finding.subject != "MPI"])
    if not blocking_failures:
        show(job.dry_run())
    if probe and blocking_failures:
        show([view.Finding("warn", "probe job", "not submitted", "Repair what has failed above.")])
    elif probe:
        show(job.findings())
    changes = [finding.mend for finding in findings if finding.mend]
    if file:
        system = other_batch_system() if name is None and examined.is_local else None
        try:
            text = (
                machine_file.from_nothing(system, examined)
                if system
                else machine_file.extending(examined, job.measured, changes)
            )
            machine_file.write(file, text)
        except Refused as error:
            show([view.Finding("FAIL", "machine file", f"not written: {error}")])
        else:
            text = f"wrote {file}. Read it, then check it with `ensemble doctor {quote(str(file))} --probe`."
            show([view.Finding("ok", "machine file", text)])
    click.echo(f"\n{view.conclusion(findings)}")
    if changes:
        click.echo(view.mending(mends.file_text(examined.machine.reference, changes)), nl=False)
    return EXIT_INCOMPLETE if view.failures(findings) else 0
