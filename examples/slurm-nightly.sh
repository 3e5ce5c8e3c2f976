#!/usr/bin/env bash
# A nightly run on Slurm. Run it from cron on a login node, in a checkout that the nodes share:
#   17 2 * * * cd /shared/perf && examples/slurm-nightly.sh --partition h100 --strict
# Omit --strict on the first run. Pass sbatch options as --sbatch=--account=perf.
set -euo pipefail

# The queue timeout, in minutes, cancels jobs that would still be waiting the next night.
exec .venv/bin/recipebench submit --test-list "${LIST:-nightly.yml}" --out reports \
  --queue-timeout 1200 "$@"
