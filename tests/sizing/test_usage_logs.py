"""Each format of usage log, from small files whose figures are worked by hand."""

import json

import pytest

from elastic.sizing import read_usage, size


def tabbed(text):
    return text.replace("|", "\t")


def pooled(path, resource="memory", **told):
    return size(read_usage(path, **told), resource, mode="waste").of(resource)


def peaks(path, resource="memory", **told):
    return pooled(path, resource, **told).peaks()[0].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "category,memory,wall_time\na,1536,90\na,512,30\n",
        "Usage in May\n\nCategory;Memory (GB);Wall Time (min)\r\na;1,5;1,5\r\n;;\r\na;0,5;0,5\r\n",
        "process\tpeak_rss_bytes\tduration\na\t1610612736\t1m 30s\na\t536870912\t0:00:30\n",
        'rule,mem,elapsed_ms\na,1.5Gi,90000\na,"524,288.0K",30000\n',
    ],
)
def test_a_table_as_users_save_it(write, text):
    found = size(read_usage(write("log.csv", text)), mode="waste").of("memory", "a")
    assert found.in_sample.recommended.usage == 1536 * 90 + 512 * 30


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("memory,wall_time\n5,1\n-5,1\n", ["line 3, column memory", "negative"]),
        ("memory,wall_time\nlots,1\n", ["line 2, column memory", "not a number"]),
        ("memory,wall_time\n2 gigs,1\n", ["unknown unit"]),
        ("memory,wall_time\ninf,1\n", ["too large"]),
        ("memory,wall_time\n", ["no rows"]),
        ("memory,secs\n5,1\n", ["--column wall_time=NAME"]),
        ("ram,wall_time\n5,1\n", ["--column memory=NAME"]),
        ("memory,wall_time,killed\n5,1,maybe\n", ["yes or no"]),
        ("memory,wall_time,state\n5,1,RUNNING\n", ["no task has ended"]),
        ("a,1,277,670,0,0\n", ["no header", "--columns"]),
        ('{"runs": []}', ["neither from `sacct --json`"]),
        ("JobID|Elapsed|MaxRSS|State\n1|00:01:00||COMPLETED\n", ["without --allocations"]),
    ],
)
def test_bad_logs(elastic, write, text, phrases):
    assert elastic("size", write("log.csv", text)).refused("log.csv", *phrases)


def test_beside_a_sure_peak_a_plain_amount_is_the_request(write):
    log = write("log.csv", "process,memory,peak_rss,cpus,cpu_time,duration\nA,8 GB,1 GB,16,90,1m\n")
    assert (peaks(log), peaks(log, "cores")) == ([1024], [1.5])
    assert pooled(log).in_sample.requested.waste == 7168 * 60
    assert peaks(log, column={"memory": "memory"}) == [8192]


def test_columns_can_be_named_and_categories_merged(elastic, write):
    log = write("log.csv", "train-1,5,1\ntrain-2,7,1\neval-1,3,1\n")
    options = ["--columns", "job,ram,wall_time", "--column", "memory=ram,category=job"]
    rows = elastic("size", log, *options, "--category-pattern", "(.*)-", "--json").json
    assert {row["category"]: row["count"] for row in rows} == {"(all)": 3, "eval": 1, "train": 2}


def test_categories_that_differ_in_case_alone_get_a_warning(write):
    usage = read_usage(write("log.csv", "category,memory,wall_time\nsort,1,1\nSORT,1,1\n"))
    assert usage.warnings == ["Sized apart, though spelled almost alike: sort and SORT."]


def test_bytes_taken_for_mb_get_a_warning(elastic, write):
    assert "memory_bytes" in elastic("size", write("log.csv", "memory,wall_time\n4e9,1\n")).err


HUMAN = """task_id|hash|name|status|exit|duration|realtime|%cpu|peak_rss|write_bytes|cpus|memory
2|bb/2|QC:ALIGN (b (x))|COMPLETED|0|9m|1m 30s|350.0%|1.5 GB|2 GB|8|4 GB
1|aa/1|QC:ALIGN (a)|CACHED|0|9m|500ms|99.5%|512 MB|0|8|4 GB
3|cc/3|REPORT|ABORTED|-|-|-|-|-|-|1|-
"""
RAW = """task_id|hash|name|status|exit|duration|realtime|%cpu|peak_rss|write_bytes|cpus|memory
2|bb/2|QC:ALIGN (b (x))|COMPLETED|0|540000|90000|350.0|1610612736|2147483648|8|4294967296
1|aa/1|QC:ALIGN (a)|CACHED|0|540000|500|99.5|536870912|0|8|4294967296
3|cc/3|REPORT|ABORTED|-|-|-|-|-|-|1|-
"""


@pytest.mark.parametrize("text", [HUMAN, RAW])
def test_nextflow_in_either_units(write, text):
    trace = write("trace.txt", tabbed(text))
    found = size(read_usage(trace), mode="waste")
    assert [(a.resource, a.category) for a in found.allocations] == [
        (resource, name) for resource in ("memory", "cores") for name in ("(all)", "QC:ALIGN")
    ]
    assert found.of("memory").in_sample.requested.waste == 2560 * 90 + 3584 * 0.5
    assert (peaks(trace), peaks(trace, "cores")) == ([512, 1536], [0.995, 3.5])
    assert peaks(trace, "disk") == [0, 2048]


def test_nextflows_rounding_is_allowed_for(write):
    rows = "".join(f"{n}/1|A ({n})|1m|1.2 GB\n" for n in range(500))
    trace = write("trace.txt", tabbed("hash|name|realtime|peak_rss\n" + rows))
    assert size(read_usage(trace)).of("memory").first_allocation >= 1.25 * 1024


def test_a_resumed_run_does_not_count_its_cache_again(write):
    assert len(read_usage(write("1.txt", tabbed(HUMAN)), write("2.txt", tabbed(HUMAN)))) == 2


def test_a_nextflow_retry_is_the_same_task(write):
    text = """task_id|name|status|exit|realtime|peak_rss|memory
1|A (x)|FAILED|137|10s|-|1 GB
2|A (y)|COMPLETED|0|60s|100 MB|1 GB
3|A (x)|FAILED|137|20s|-|2 GB
4|A (x)|COMPLETED|0|60s|900 MB|4 GB
"""
    found = pooled(write("trace.txt", tabbed(text)))
    assert found.peaks()[0].tolist() == [100, 2049]  # more than it was killed at
    assert (found.killed, found.assumed_peaks, found.in_sample.requested.retries) == (2, 0, 1)
    lost = 1024 * 10 + 2048 * 20
    assert found.in_sample.requested.waste == lost + 60 * (924 + 4096 - 2049)


def test_an_exit_code_that_may_be_a_kill_is_the_users_to_say(elastic, write):
    text = "name|status|exit|memory|peak_rss|duration\nA (1)|FAILED|140|4 GB|-|9s\n"
    trace = write("trace.txt", tabbed(text + "A (2)|COMPLETED|0|4 GB|1 GB|9s\n"))
    assert "--kill-codes" in elastic("size", trace).err
    rows = elastic("size", trace, "--kill-codes", "140", "--mode", "fixed", "--json").json
    assert (rows[1]["category"], rows[1]["maximum"]) == ("A", 8192)


def test_a_kill_is_not_explained_by_another_task_of_its_name(write):
    text = "name|status|exit|realtime|peak_rss\nA|FAILED|137|9s|-\n" + "A|COMPLETED|0|9s|9 MB\n" * 2
    assert peaks(write("trace.txt", tabbed(text))) == [18, 9, 9]


SACCT = """\
JobID|State|ExitCode|Elapsed|TotalCPU|NNodes|NTasks|AllocCPUS|ReqMem|MaxRSS|TRESUsageInMax|JobName
7|COMPLETED|0:0|00:10:00|30:00.000|1||4|8G|||one|with a bar
7.batch|COMPLETED|0:0|00:10:00|00:01.000|1|1|4||10240K||batch
7.0|COMPLETED|0:0|00:05:00|29:59.000|1|1|4||1.50G|cpu=00:29:59,gres/gpumem=9000M|python
8_1|COMPLETED|0:0|00:10:00|01:20:00|2||8|500Mc|||mpi
8_1.extern|COMPLETED|0:0|00:10:00|00:00:00|2|2|8||0|gres/gpumem=0|extern
8_1.0|COMPLETED|0:0|00:10:00|01:20:00|2|8|8||100M||solver
9|PENDING|0:0|00:00:00|00:00:00|1||1|1G|||waits
10|CANCELLED by 5|0:0|00:00:00|00:00:00|1||1|1G|||never ran
"""


def test_sacct_takes_usage_from_steps_and_requests_from_jobs(write):
    log = write("sacct.txt", SACCT)
    assert read_usage(log).category == ["one|with a bar", "mpi"]
    assert peaks(log) == [1536, 4 * 100]
    assert peaks(log, "cores") == [3, 1]
    assert peaks(log, "gpu_memory") == [9000]
    assert pooled(log).in_sample.requested.waste == 600 * (8192 - 1536 + 2000 - 400)


@pytest.mark.parametrize(
    ("job", "step", "rss"),
    [
        ("OUT_OF_MEMORY|0:125", "OUT_OF_MEMORY|0:125", "1M"),
        ("FAILED|1:0", "OUT_OF_ME+|0:125", "1M"),
        ("COMPLETED|0:0", "OUT_OF_MEMORY|0:125", ""),
        ("FAILED|0:9", "CANCELLED by 0|0:9", "1M"),
        ("FAILED|9:0", "CANCELLED by 0|0:9", "1025M"),
    ],
)
def test_each_way_that_slurm_kills_for_memory(write, job, step, rss):
    text = (
        f"JobID|State|ExitCode|Elapsed|ReqMem|MaxRSS\n1|{job}|01:00|1G|\n1.0|{step}|01:00||{rss}\n"
    )
    text += "2|COMPLETED|0:0|01:00|1G|\n2.0|COMPLETED|0:0|01:00||9M\n"
    assert peaks(write("sacct.txt", text)) == pytest.approx([2048, 9], abs=2)


def test_the_fullest_node_sets_a_jobs_memory(write):
    text = "JobID|Elapsed|NNodes|NTasks|AllocCPUS|MaxRSS\n1|01:00|2||4|\n1.batch|01:00|1|1|3|1M\n"
    assert peaks(write("sacct.txt", text + "1.0|01:00|2|4|4|100M\n")) == [300]


def test_a_requeued_job_keeps_each_runs_steps(write):
    text = "JobID|Elapsed|MaxRSS\n1|01:00|\n1.batch|01:00|5M\n1|02:00|\n1.batch|02:00|7M\n"
    assert peaks(write("sacct.txt", text)) == [5, 7]


def test_sacct_json_has_steps_too(write):
    def used(mb):
        return [{"type": "mem", "name": None, "count": mb * 2**20}]

    step = {
        "step": {"id": 0, "name": "python"},
        "state": ["COMPLETED"],
        "nodes": {"count": 1},
        "tasks": {"count": 2},
        "time": {"total": {"seconds": 239, "microseconds": 500_000}},
        "tres": {"requested": {"max": used(300), "total": used(400)}},
    }
    job = {
        "job_id": 4,
        "name": "a",
        "state": {"current": "COMPLETED"},
        "time": {"submission": 1, "elapsed": 60},
        "tres": {"allocated": [{"type": "mem", "count": 1000}, {"type": "node", "count": 1}]},
        "steps": [step],
    }
    log = write("sacct.json", json.dumps({"jobs": [job]}))
    assert (peaks(log), peaks(log, "cores")) == ([400], [239.5 / 60 / 2])
    assert pooled(log).in_sample.requested.waste == 600 * 60

    for signal in ({"signal_id": 9}, {"id": {"set": True, "number": 9}}):
        job |= {"state": {"current": "FAILED"}, "exit_code": {"signal": signal}}
        assert peaks(write("sacct.json", json.dumps({"jobs": [job]}))) == [2000]


def benchmark(*rss_mb):
    rows = "".join(f"60.0|0:01:00|{rss}|0|5|150.0|120\n" for rss in rss_mb)
    return tabbed("s|h:m:s|max_rss|io_in|io_out|mean_load|cpu_time\n" + rows)


def test_a_folder_of_snakemake_benchmarks(write):
    write("bench/align/a.tsv", benchmark(100, 110))
    write("bench/align/deep/b.txt", benchmark(120))
    write("bench/sort.a.benchmark.txt", benchmark(30))
    write("bench/sort.quick.benchmark.txt", benchmark("NA"))
    write("bench/notes.md", "Not a benchmark")
    extended = {"s": 60, "max_rss": 40, "rule_name": "sort", "resources": {"mem_mb": 1048.576}}
    write("bench/x.jsonl", json.dumps(extended) + "\n")
    found = size(read_usage("bench"), mode="fixed")
    align, sort = found.of("memory", "align"), found.of("memory", "sort")
    assert (align.count, align.maximum, sort.count, sort.maximum) == (3, 120, 2, 40)
    assert sort.in_sample.requested.waste == pytest.approx(60 * 960)
    assert found.of("cores", "align").largest_peak == 2
    assert "Passed over 1 file with no benchmark: notes.md." in found.warnings
    assert "There is no reading of memory for 1 of 6 tasks." in found.warnings


def test_cpu_time_after_snakemakes_last_sample_is_allowed_for(write):
    # Four busy threads for 44 s, of which it saw 15.5.
    write("bench/a.tsv", tabbed("s|max_rss|cpu_time\n44|100|62\n"))
    assert size(read_usage("bench")).of("cores").tries == (4,)


def test_a_rule_elsewhere_in_the_path(write):
    for name in ("a.bwa.txt", "b.bwa.txt"):
        write(f"bench/{name}", benchmark(5))
    assert read_usage("bench", category_pattern=r"\.(\w+)\.txt").category == ["bwa", "bwa"]


def test_a_folder_with_no_benchmark(elastic, write):
    write("results/trace.txt", tabbed(HUMAN))
    assert elastic("size", "results").refused("name the files")
