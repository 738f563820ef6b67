#!/bin/bash
# Usage: sbatch [SBATCH OPTIONS] train.sbatch [TORCHRUN OPTIONS] SCRIPT [ARGS]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# At the time limit, ranks have only KillWait (30 s by default) to save. This stops them earlier.
#SBATCH --signal=TERM@150

# Without exec, scancel ends this shell, and srun is killed before it has logged how the job ended.
# This script runs on the first node, so that is where the nodes meet.
exec srun --label trainlaunch torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node auto \
    --rdzv-backend c10d --rdzv-endpoint "$(hostname):29400" --rdzv-id "$SLURM_JOB_ID" \
    --log-dir "logs/$SLURM_JOB_ID" "$@"
