#!/bin/bash
# A SLURM job on several nodes.
# sbatch --nodes=4 multi_node.sbatch --config my-run.yaml --trainer.strategy deepspeed_stage_3
# Submit it with the environment active that has vl-lightning. Devices and nodes follow from the allocation.
# Every node must see the same trainer.default_root_dir.
#SBATCH --job-name=vl-lightning
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Ten minutes before the limit, the run finishes its step, saves, and puts the job back in the queue.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# The first node hosts the rendezvous. A requeued job may get other nodes, so this is read at every start.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR

# Some SLURM releases do not hand --cpus-per-task on to srun.
exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" vl-lightning fit "$@"
