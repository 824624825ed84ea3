"""What the records and commands of Slurm and PBS mean."""
