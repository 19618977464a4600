# The energy and pressure of a Lennard-Jones fluid over temperature, with LAMMPS:
#
#     ensemble run campaign.yaml && cat table.txt     # and open energy.svg
#     ensemble results last 'md-*'                    # every run's values
#
# Then add a temperature, edit a script or the deck, or delete a file, and run it again. Only what has to run does,
# and `ensemble plan campaign.yaml` says beforehand what that is. More ranks or nodes rerun nothing.
#
# On a Slurm cluster: resource: {resource: generic.slurm, nodes: 1, walltime: 10, mpi: pmix}
name: campaign
incremental: true
resource: {resource: local.localhost, cpus: 2}

variables:
  density: 0.8442
  steps: 300 # Enough for a demonstration. For a real study: --set steps=50000

tasks:
  - name: "md-{{T}}-{{seed}}"
    sweep:
      T: &temperatures [1.0, 1.5, 2.5]
      seed: {from: 1, to: 3}
    templates: [in.fluid] # Each run gets a copy with its own values.
    command: lmp -in in.fluid
    ranks: 1
    mpi: true
    creates: [final.data]
    results:
      energy: '^mean energy (\S+)'
      pressure: '^mean pressure (\S+)'

  # $ENSEMBLE_AFTER is a CSV file with the sweep values and the results of the tasks that `after` names.
  - name: "mean-{{T}}"
    sweep: {T: *temperatures}
    after: "md-{{T}}-*"
    command: python3 {{here}}/mean.py "$ENSEMBLE_AFTER" energy pressure > mean.json
    results: mean.json

  - name: table
    after: "mean-*"
    workdir: "{{here}}"
    command: python3 {{here}}/table.py "$ENSEMBLE_AFTER" T energy pressure > table.txt
    creates: [table.txt]

  - name: plot
    after: "mean-*"
    workdir: "{{here}}"
    command: python3 {{here}}/plot.py "$ENSEMBLE_AFTER" T energy > energy.svg
    creates: [energy.svg]
