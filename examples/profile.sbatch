#!/bin/bash
#SBATCH --job-name=elastic-profile
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=00:50:00

# Every node needs the same environment and code. Only the first writes to profiles/.
set -e
elastic doctor
elastic profile --model examples/my_model.py:build --precision bf16
elastic fit
