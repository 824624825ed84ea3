"""The baseline for replay speed: a plain SimPy FIFO replay. Usage: simpy_fifo.py TRACE GPUS."""

import csv
import sys

import simpy


def main():
    path, cluster_gpus = sys.argv[1], int(sys.argv[2])
    with open(path, newline="") as stream:  # noqa: PTH123
        jobs = [
            (float(row["submit_time"]), float(row["run_time"]), int(row["gpu_num"]))
            for row in csv.DictReader(stream)
        ]
    jobs.sort(key=lambda job: job[0])
    clock = simpy.Environment(jobs[0][0])
    pool = simpy.Container(clock, cluster_gpus, init=cluster_gpus)
    completion_s = []

    def job(submit_s, duration_s, gpus):
        yield pool.get(gpus)
        yield clock.timeout(duration_s)
        yield pool.put(gpus)
        completion_s.append(clock.now - submit_s)

    def arrivals():
        for submit_s, duration_s, gpus in jobs:
            yield clock.timeout(submit_s - clock.now)
            clock.process(job(submit_s, duration_s, gpus))

    clock.process(arrivals())
    clock.run()
    print(sum(completion_s) / len(completion_s))


if __name__ == "__main__":
    main()
