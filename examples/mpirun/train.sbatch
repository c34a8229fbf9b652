#!/usr/bin/env bash
# Trains on a Slurm cluster. Flags after the script's name go to `rowferry train`:
#
#     sbatch --nodes 4 examples/mpirun/train.sbatch clicks.csv.gz --label click
#
#SBATCH --job-name rowferry
#SBATCH --ntasks-per-node 2
#SBATCH --cpus-per-task 8
#SBATCH --output rowferry-%j.log
set -euo pipefail

# The ranks meet at the first node, so this works whether or not the site has MPI. With MPI, add
# `--mpi pmix` (Open MPI) or `--mpi pmi2` (MPICH) to srun, and dense gradients go by MPI.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export ROWFERRY_RENDEZVOUS=$first_node:$((20000 + SLURM_JOB_ID % 10000))
ROWFERRY_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export ROWFERRY_TOKEN

srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit rowferry train "$@"
