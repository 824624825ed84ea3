"""What Slurm's fields, TRES, states, variables and commands mean. Nothing else knows them."""
