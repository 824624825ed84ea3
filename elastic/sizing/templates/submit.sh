#!/usr/bin/env bash
# Written by elastic size. Use: bash THIS_FILE CATEGORY [--sbatch-option=VALUE ...] SCRIPT [ARG ...]
# It waits for the job, and submits it again at the next size if it ran out; of an array, only the
# tasks that did. Sizes are for a node, so take any --mem-per-cpu or --mem-per-gpu out of SCRIPT.
# A job keeps the count of GPUs that it asks for. If it asks for none, the log's count is used.

# A kill by the kernel, or by Slurm where it polls memory.
out_of_memory='\|OUT_OF_MEMORY|\|FAILED\|(0:9|9:0|137:0)'
# Running out of disk or GPU memory looks like any other error.
any_failure='\|OUT_OF_MEMORY|\|FAILED'

sizes_of() {
    case $1 in
# CATEGORIES
        (*) return 1 ;;
    esac
}

# The value that the job gives an option, by its long name or its letter.
asked() {
    local pattern=".* (--$1[= ]${2:+|-$2}) *([^ ]+)"
    [[ $given =~ $pattern ]] && echo "${BASH_REMATCH[2]}"
}

# The sum of a list such as a100:2,v100, where an entry with no count is one.
count_in() {
    local entries entry sum=0
    IFS=, read -ra entries <<<"$1"
    for entry in "${entries[@]}"; do
        [[ $entry =~ (^|:)([0-9]+)$ ]] && sum=$((sum + 10#${BASH_REMATCH[2]})) || sum=$((sum + 1))
    done
    echo "$sum"
}

# The entries of --gres that are GPUs, or with -v the others.
gres() { asked gres | tr , '\n' | grep -E "$@" '^(gres[:/])?gpu(:|$)' | paste -sd, -; }

# From gpu:TYPE:COUNT, the job's own requests with that type.
with_gpu_type() {
    local type=${1#gpu:} entry=$1 option value others
    type=${type%:*} others=$(gres -v)
    for option in 'gpus G' gpus-per-node gpus-per-task gpus-per-socket; do
        value=$(asked $option) || continue
        sizes+=("--${option% *}=$type:$(count_in "$value")") entry=
    done
    [[ $(gres) ]] && entry=gpu:$type:$(count_in "$(gres)")
    [[ $entry ]] && sizes+=("--gres=$entry${others:+,$others}")
}

category=$1
shift
options=() again=()
while [[ $1 == -* ]]; do
    options+=("$1")
    shift
done
# sbatch reads no further than the script's first command.
given=$([[ -f $1 ]] && sed -nE '/^[[:space:]]*[^#[:space:]]/q; s/^#SBATCH([^#]*).*/\1/p' "$1")
given=$(tr -d "\"'\r" <<<" $given ${options[*]}" | tr '\t\n' '  ')

nodes=$(asked nodes N)
nodes=$(count_in "${nodes%-*}")
((nodes)) || nodes=1
tasks=$(count_in "$(asked ntasks-per-node || asked tasks-per-node)")
((tasks)) || tasks=$((($(count_in "$(asked ntasks n)") + nodes - 1) / nodes))
gpus=$(count_in "$(asked gpus-per-node || gres)")
((gpus)) || gpus=$((($(count_in "$(asked gpus G)") + nodes - 1) / nodes))
((gpus)) || gpus=$(($(count_in "$(asked gpus-per-task)") * (tasks ? tasks : 1)))
case $gpus in
    (0) part='no GPU' ;;
    (1) part='1 GPU' ;;
    (*) part="$gpus GPUs" ;;
esac

cores_for=task
if ! sizes_of "$category ($part)" && ! sizes_of "$category"; then
    echo "No sizes for the category $category." >&2
    exit 2
fi
if [[ $cores_for == node ]] && ((tasks > 1)); then
    cores_for=none
    echo "Cores stay as the job asks: it has several tasks a node, and the log saw one." >&2
fi

for try in "${tries[@]}"; do
    read -ra flags <<<"$try"
    sizes=()
    for flag in "${flags[@]}"; do
        case $flag in
            (--gres=*) with_gpu_type "${flag#*=}" ;;
            (--cpus-per-task=*) [[ $cores_for == none ]] || sizes+=("$flag") ;;
            (*) sizes+=("$flag") ;;
        esac
    done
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
    echo "Job $job failed with ${sizes[*]}." >&2
done
exit $status
