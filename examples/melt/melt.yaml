# Melts a Lennard-Jones crystal at several temperatures with LAMMPS, then tabulates the energies:
#
#     ensemble run melt.yaml && cat energies.txt
#
# On a Slurm cluster: resource: {resource: generic.slurm, nodes: 1, walltime: 10, mpi: pmix}
name: melt
resource: {resource: local.localhost, cpus: 2}
on_failure: abort
shared_data: [in.melt]

stages:
  - name: simulate
    tasks:
      - name: "T={{temperature}}"
        sweep: {temperature: [0.5, 1.5, 3.0]}
        link_input_data: [$SHARED/in.melt]
        command: lmp -in in.melt -var T {{temperature}}
        ranks: 2
        mpi: true

  - name: analyse
    tasks:
      - name: table
        upload_input_data: [analyse.py]
        # The star makes one entry for each task of the sweep, with that task's own temperature.
        copy_input_data: ["{{sandbox:simulate/*}}/energy.txt > energy-{{temperature}}.txt"]
        command: python3 analyse.py energy-*.txt > energies.txt
        download_output_data: [energies.txt]
