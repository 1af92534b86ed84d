# Submits the jobs to SLURM. docs/slurm.md shows how to add a site's account and partition.
executor: slurm
jobs: 200
# Per submission: the jobs of a group run one after another.
cores: 1
local-cores: 1

# Each retry asks for twice the memory and time.
retries: 2
keep-going: true
latency-wait: 60

# The plugin waits for ever for a job that is not listed. squeue forgets a job MinJobAge after its
# end, and sacct knows none where there is no accounting: so the command depends on the cluster.
__use_yte__: true
__definitions__:
  - from subprocess import getoutput
slurm-status-command: ?"sacct" if "/slurmdbd" in getoutput("scontrol show config") else "squeue"

# For rules without a resource estimate.
default-resources:
  mem_mb: 4000 * 2 ** (attempt - 1)
  runtime: 60 * 2 ** (attempt - 1)

# Short jobs share a submission with the long job before or after them.
groups:
  exemplars: batch
  responses: batch
  affinity: graph
  spectrum: graph
  cluster: models
  learn: models
  detect: models
  evaluate: models
