"""Any input gives advice or an InputError."""

import json
import random
from pathlib import Path

import pytest
from damage import ROUNDS, damaged_json, damaged_text
from sacct_logs import export, job, on_gpus

from elastic.common.errors import InputError
from elastic.sizing import read_usage, settings_for, size
from elastic.traces import read_trace

CASES = Path(__file__).parent / "cases"
STEP = {"MaxRSS": "3G", "TotalCPU": "30:00.000", "AveCPU": "00:30:00"}
LOGS = {
    "sacct": export(
        on_gpus(4, tasks=1),
        on_gpus(2, State="OUT_OF_MEMORY"),
        job(STEP | {"step": "batch"}, STEP, STEP, nodes=2, State="TIMEOUT"),
    ),
    "old sacct": "JobID|Elapsed|NNodes|NCPUS|ReqMem|MaxRSS|MaxDiskWrite\n"
    "1|01:00|2|4|2Gc||\n1.0|01:00|2|4|2Gc|5M|1G\n",
    "pbs": "03/01/2025 01:10:00;E;1.a;jobname=x start=5 end=9 Resource_List.mem=1gb "
    "Resource_List.ncpus=2 Resource_List.nodect=1 Exit_status=0 resources_used.mem=900kb "
    "resources_used.cput=00:01:00 resources_used.walltime=00:01:00 resources_used.cpupercent=9\n",
    "json": (CASES / "json-2302-exit137.json").read_text(),
    "report": "\n".join((CASES / "efficiency-report.csv").read_text().splitlines()[:5]),
    "nextflow": "task_id,hash,native_id,name,status,exit,attempt,realtime,time,%cpu,cpus,peak_rss,"
    "memory\n1,a,5,A (x),FAILED,-,1,9s,1h,-,2,-,1 GB\n2,b,6,A (x),COMPLETED,0,2,9s,1h,99%,2,1.2 GB,"
    "2 GB\n3,c,7,B,FAILED,137,1,900,-,5,1,1024,4096\n",
    "snakemake": "s\tmax_rss\tmax_uss\tmax_pss\tmean_load\tcpu_time\tthreads\tresources\n"
    "60.5\t900\t40\t200\t150\t90\t4\t{'mem_mb': 1000}\n",
    "snakemake json": '{"s": 60, "max_rss": 40, "rule_name": "a", "cpu_time": 9, "threads": 1}\n',
    "table": "category,memory,requested_memory,cpu_time,cpus,gpus,gpu_memory,wall_time,state\n"
    "a,100,200,50,2,1,900,60,done\na,150,150,90,2,4,0,30,OOM\nb,5,,1,1,,,0,FAILED\n",
}


def advise(path, draw):
    found = size(read_usage(path), mode=draw.choice([None, None, "waste", "throughput"]))
    json.dumps(found.summary(), allow_nan=False)
    assert all(min(a.tries) > 0 for a in found.allocations)
    settings_for(found, draw.choice(["slurm", "snakemake", "nextflow"])).text.encode()


@pytest.mark.parametrize("kind", LOGS)
def test_advice_or_an_input_error(write, kind):
    draw, text, advised = random.Random(f"{kind} {ROUNDS}"), LOGS[kind], 0
    advise(write("log", text), draw)
    uses = [advise]
    if kind == "json":
        uses.append(lambda log, _: read_trace(log))
    for _ in range(ROUNDS):
        damage = damaged_json if "json" in kind and draw.random() < 0.8 else damaged_text
        path = write("log", damage(text, draw))
        for use in uses:
            try:
                use(path, draw)
                advised += 1
            except InputError:
                pass
    assert advised
