#!/usr/bin/env bash
# Train on Slurm, with one process a GPU. Submit it from an environment that has omni_jax[cuda]:
#   sbatch --nodes 2 launch/slurm.sh --config sft_64k_h100_16 --data chats.jsonl --output run
# Ten minutes before the time limit the run saves and exits. Submit it again to resume.
#SBATCH --job-name omni_jax
#SBATCH --ntasks-per-node 8
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --signal TERM@600
set -euo pipefail
srun python -m launch.train --hosts.detect true "$@"
