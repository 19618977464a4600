"""Lists the long tests that run only with `LONG_TESTS=1`, so that the others stay within the time for a check."""

LONG = (
    "tests/contract/launchers/test_rendering.py::test_shellcheck_finds_no_fault",
    "tests/e2e/doctor/test_doctor.py::test_the_probe_goes_through_the_other_batch_systems",
    "tests/e2e/doctor/test_mends.py",
    "tests/e2e/examples/test_examples.py::test_the_melt_gives_the_energies_of_lammps_by_hand[local]",
    "tests/e2e/functions/test_random.py::test_the_generator_of_pytorch",
    "tests/e2e/functions/test_ranks.py::test_two_trainings_on_two_nodes_and_a_killed_rank",
    "tests/e2e/injected_failures/test_job_time.py",
    "tests/e2e/mirrors/test_servers.py::test_servers_that_hang_and_restart",
    "tests/e2e/sessions/test_resume.py::test_a_real_time_limit_leads_to_a_smaller_job",
    "tests/e2e/site_machines/test_tacc.py",
    "tests/e2e/slurm/test_slurm_jobs.py::test_a_job_on_another_cluster",
    "tests/e2e/slurm/test_slurm_like_a_site.py::test_lammps_melts_a_crystal",
    "tests/e2e/workers/test_many_workers.py::test_ten_thousand_workers",
)
