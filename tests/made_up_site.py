"""The sacct export of a made-up cluster, from a scheduler that shares no code with ours.

Each pool starts its jobs in order, passing over those that their account's limit blocks.
"""

import heapq
import random
from collections import Counter, defaultdict, deque
from datetime import datetime, timedelta

POOLS = {"a100": 24, "h100": 8}
LIMITS = {"genomics": 8, "language": 24, "vision": 16}
HEADER = "JobID|User|Account|QOS|Partition|State|Submit|Eligible|Start|End|Elapsed|Timelimit"
HEADER += "|AllocTRES|JobName"
ENDINGS = ["COMPLETED"] * 15 + ["FAILED"] * 3 + ["CANCELLED by 1001", "TIMEOUT"]


def cluster_file(scale=1):
    pool = '[[pools]]\nname = "{0}"\ngpu_type = "{0}"\nnodes = {1}\ngpus_per_node = 8\n'
    limit = '[[limits]]\naccount = "{}"\nmax_gpus = {}\n'
    tables = [pool.format(name, gpus * scale // 8) for name, gpus in POOLS.items()]
    return "\n".join(tables + [limit.format(name, n * scale) for name, n in LIMITS.items()])


def export(count, seed=0, scale=1):
    """`scale` multiplies the pools, the limits, the users and the rate of jobs."""
    jobs = list(_draw(count, random.Random(seed), scale))
    _schedule(jobs, scale)
    return "\n".join([HEADER, *map(_line, jobs)]) + "\n"


def _draw(count, draw, scale):
    now_s = 0
    for number in range(count):
        now_s += draw.expovariate(scale / 1900)
        account = draw.choice(["genomics"] * 5 + ["language"] * 4 + ["vision"] * 3)
        run_s, state = 60 + int(min(draw.lognormvariate(8.8, 1), 80_000)), draw.choice(ENDINGS)
        limit_s = next(h for h in (1, 4, 12, 24) if 3600 * h >= run_s) * 3600
        limit_s = limit_s if state == "TIMEOUT" else max(limit_s, draw.choice([0, 48 * 3600]))
        yield {
            "id": 1000 + number,
            "user": f"{account[:3]}{draw.randrange(4 * scale)}",
            "account": account,
            "pool": draw.choice(["a100", "a100", "a100", "h100"]),
            "gpus": draw.choice([1, 1, 1, 1, 2, 2, 4, 8]),
            "submit_s": int(now_s),
            "eligible_s": int(now_s) + draw.choice([0] * 19 + [7200]),
            "run_s": min(run_s, 4 * 3600) if state == "TIMEOUT" else run_s,
            "limit_s": limit_s,
            "state": state,
        }


def _schedule(jobs, scale):
    free = Counter({name: gpus * scale for name, gpus in (POOLS | LIMITS).items()})
    events = [(job["eligible_s"], 1, at) for at, job in enumerate(jobs)]
    heapq.heapify(events)
    queues = defaultdict(deque)
    while events:
        now_s, is_arrival, at = heapq.heappop(events)
        job = jobs[at]
        if is_arrival:
            queues[job["pool"], job["account"], job["gpus"]].append(at)
        else:
            free.update(dict.fromkeys((job["pool"], job["account"]), job["gpus"]))
        stuck = set()
        while heads := [
            (queue[0], key)
            for key, queue in queues.items()
            if queue and key[0] not in stuck and key[2] <= free[key[1]]
        ]:
            at, (pool, account, gpus) = min(heads)
            if gpus > free[pool]:
                stuck.add(pool)
                continue
            queues[pool, account, gpus].popleft()
            free.subtract(dict.fromkeys((pool, account), gpus))
            jobs[at]["start_s"] = now_s
            heapq.heappush(events, (now_s + jobs[at]["run_s"], 0, at))


def _line(job):
    times_s = job["submit_s"], job["eligible_s"], job["start_s"], job["start_s"] + job["run_s"]
    dates = [(datetime(2026, 3, 2) + timedelta(seconds=s)).isoformat() for s in times_s]
    limit_s = job["run_s"] // 60 * 60 if job["state"] == "TIMEOUT" else job["limit_s"]
    spans = [_span(time_s) for time_s in (job["run_s"], limit_s)]
    tres = f"gres/gpu:{job['pool']}={job['gpus']},gres/gpu={job['gpus']},node=1"
    owner = job["id"], job["user"], job["account"], "normal", job["pool"], job["state"]
    return "|".join(map(str, [*owner, *dates, *spans, tres, "train"]))


def _span(time_s):
    days, rest_s = divmod(time_s, 86_400)
    clock = f"{rest_s // 3600:02}:{rest_s // 60 % 60:02}:{rest_s % 60:02}"
    return f"{days}-{clock}" if days else clock
