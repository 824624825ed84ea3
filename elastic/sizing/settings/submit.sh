#!/usr/bin/env bash
# Written by elastic size. Use: bash THIS_FILE CATEGORY [--sbatch-option=VALUE ...] SCRIPT [ARG ...]
# It waits for the job, and submits it again at the next size if it ran out; of an array, only the
# tasks that did. Sizes are for a node, so take any --mem-per-cpu or --mem-per-gpu out of SCRIPT.
# --cpus-per-task suits a job whose tasks srun starts.

# A kill by the kernel, or by Slurm where it polls memory.
out_of_memory='\|OUT_OF_MEMORY|\|FAILED\|(0:9|9:0|137:0)'
# Running out of disk or GPU memory looks like any other error.
any_failure='\|OUT_OF_MEMORY|\|FAILED'

category=$1
shift
case $category in
# CATEGORIES
    (*)
        echo "No sizes for the category $category." >&2
        exit 2 ;;
esac

options=() again=()
while [[ $1 == -* ]]; do
    options+=("$1")
    shift
done
for try in "${tries[@]}"; do
    read -ra sizes <<<"$try"
    job=$(sbatch --parsable --wait "${options[@]}" "${sizes[@]}" "${again[@]}" "$@")
    status=$? job=${job%%;*}
    [[ $status == 0 || -z $job ]] && exit $((status ? status : ${failed:-0}))
    # Accounting lags the end of a job.
    for _ in {1..30}; do
        rows=$(sacct --jobs="$job" --noheader --parsable2 --format=JobID,State,ExitCode)
        [[ -n $rows && ! $rows =~ RUNNING|PENDING|COMPLETING ]] && break
        sleep 2
    done
    ran_out=$(grep -E "$retry_on" <<<"$rows" | cut -d'|' -f1 | cut -d. -f1 | sort -u)
    [[ -z $ran_out ]] && exit $status
    grep -E '^[^.|]*\|' <<<"$rows" | grep -v '|COMPLETED|' | cut -d'|' -f1 |
        grep -qvxF "$ran_out" && failed=$status
    [[ $ran_out == *_* ]] && again=("--array=$(cut -d_ -f2 <<<"$ran_out" | paste -sd, -)")
    echo "Job $job failed with $try." >&2
done
exit $status
