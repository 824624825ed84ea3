"""Any input gives advice or an InputError, quickly. Set FUZZ_ROUNDS for a longer run."""

import json
import os
import random
import re
import time
from pathlib import Path

import pytest
from sacct_logs import export, job, on_gpus

from elastic.errors import InputError
from elastic.sizing import read_usage, settings_for, size
from elastic.traces import read_trace

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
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
CELLS = [
    *("", "-", "0", "-1", "0.5", "1e-320", "1e17", "1e400", "nan", "inf", "9" * 19, "9" * 5000),
    *("1K", "9E", "16777216T", "0n", "1-", "99999999-00:00:00", "00:00:00", "INVALID", "Unknown"),
    *("0001-01-01", "1.batch", "FAILED", "gres/gpu=" + "9" * 400, "²", "٣", "\0", '"', "\n", "|"),
]
VALUES = [None, True, -1, 0, 0.5, 2**32 - 2, 2**63, 2**64, 10**400, "", "x", "a|b,c=d", [], {}]
VALUES += [[[]], {"set": True}, {"set": True, "number": [1]}, float("nan"), float("inf"), "\ud800"]


def damaged_text(text, draw):
    parts = re.split(draw.choice([r"([|,\t\n])", r"([|,\t\n=:])", r"(\n)"]), text)
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(0, len(parts), 2)
        parts[at] = draw.choice(CELLS if draw.random() < 0.7 else parts)
    return "".join(parts)[: draw.randrange(len(text)) if draw.random() < 0.05 else None]


def damaged_json(text, draw):
    def places(node):
        keys = node if isinstance(node, dict) else range(len(node)) if type(node) is list else ()
        return [place for key in keys for place in [(node, key), *places(node[key])]]

    content = json.loads(text)
    for node, key in draw.sample(places(content), draw.randint(1, 3)):
        node[key] = draw.choice(VALUES)
    return json.dumps(content)


def advise(path, draw):
    found = size(read_usage(path), mode=draw.choice([None, None, "waste", "throughput"]))
    json.dumps(found.summary(), allow_nan=False)
    assert all(min(a.tries) > 0 for a in found.allocations)
    settings_for(found, draw.choice(["slurm", "snakemake", "nextflow"])).text.encode()


@pytest.mark.parametrize("kind", LOGS)
def test_advice_or_an_input_error(write, kind):
    draw, text, advised = random.Random(f"{kind} {ROUNDS}"), LOGS[kind], 0
    advise(write("log", text), draw)
    for _ in range(ROUNDS):
        damage = damaged_json if "json" in kind and draw.random() < 0.8 else damaged_text
        path, started_s = write("log", damage(text, draw)), time.process_time()
        for use in [advise, *[lambda log, _: read_trace(log)] * (kind == "json")]:
            try:
                use(path, draw)
                advised += 1
            except InputError:
                pass
        assert time.process_time() - started_s < 2
    assert advised
