#!/bin/bash
# A SLURM job on one node with eight GPUs.
# sbatch one_node.sbatch --config my-run.yaml --trainer.strategy deepspeed_stage_3
# Submit it with the environment active that has vl-lightning. Devices follow from the allocation.
#SBATCH --job-name=vl-lightning
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit, the run finishes its step, saves, and puts the job back in the queue.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Some SLURM releases do not hand --cpus-per-task on to srun.
exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" vl-lightning fit "$@"
