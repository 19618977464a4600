site_name: Ensemble
site_description: Run thousands of simulations in one batch job, with every rank on its own cores and GPUs.
strict: true
# The pages also open straight from the disk, as on a login node.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # It would come from the network.
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Learn:
      - Start here: index.md
      - how-it-works.md
      - tutorial-laptop.md
      - tutorial-cluster.md
      - tutorial-second-week.md
      - choosing.md
  - Get something done:
      - recipes.md
      - troubleshooting.md
  - Describe work:
      - yaml.md
      - python.md
      - functions.md
      - tasks.md
      - placement.md
      - files.md
      - dependencies.md
      - results.md
  - Run it:
      - planning.md
      - commands.md
      - remote.md
      - campaigns.md
      - watching.md
      - report.md
      - failures.md
      - walltime.md
      - pools.md
      - sessions.md
  - With other tools:
      - snakemake.md
      - other-tools.md
      - entk.md
      - mirrors.md
  - Sites:
      - machines.md
      - doctor.md
      - adding-a-machine.md
      - batch-systems.md
      - slurm.md
      - launchers.md
  - Look up:
      - task-fields.md
      - resources.md
      - reference.md
      - performance.md
      - back-ends.md
  - Contribute:
      - architecture.md
      - internals.md
      - journal.md
      - test-beds.md
