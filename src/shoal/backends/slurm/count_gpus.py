"""Run on each node of an allocation, it prints the number of GPUs that the job has there."""

import os

from shoal.backends.gpus import visible_gpus

if __name__ == "__main__":
    # Where Slurm has granted none, nvidia-smi may still list those of other jobs.
    is_granted = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_GPUS_ON_NODE")
    print(f"node {os.environ['SLURMD_NODENAME']} has {len(visible_gpus()) if is_granted else 0}")
