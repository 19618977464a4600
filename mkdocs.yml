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
  - Start:
      - index.md
      - resources.md
      - entk.md
  - Describe:
      - yaml.md
      - python.md
      - functions.md
      - snakemake.md
      - other-tools.md
      - tasks.md
      - placement.md
      - files.md
      - dependencies.md
  - Run:
      - commands.md
      - campaigns.md
      - remote.md
      - pools.md
      - watching.md
      - report.md
      - results.md
      - failures.md
      - mirrors.md
      - performance.md
  - Sites:
      - machines.md
      - doctor.md
      - adding-a-machine.md
      - batch-systems.md
      - slurm.md
      - launchers.md
      - back-ends.md
  - Look up:
      - reference.md
      - journal.md
      - architecture.md
