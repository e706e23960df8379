"""Other machines: reached through ssh or Slurm, or met on torch's store."""
