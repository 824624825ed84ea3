"""Advice is no worse than the log's own requests, or says that it is."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacct_logs import export, on_gpus

from elastic.sizing import read_usage, size, usage_from_columns


def test_jobs_of_one_name_are_sized_by_their_gpus(write):
    jobs = [on_gpus(gpus, memory_mb=7000) for gpus in (1, 2, 8) for _ in range(30)]
    found = size(read_usage(write("log.txt", export(*jobs))), "memory")
    parts = {a.category: a for a in found.allocations[1:]}
    assert list(parts) == ["train (1 GPU)", "train (2 GPUs)", "train (8 GPUs)"]
    for a in parts.values():
        assert (a.part_of, a.worse_than_requested) == ("train", False)
        assert a.tries == pytest.approx([7000 * a.gpus], rel=0.02)
    whole = found.of("memory", "train")
    assert (whole.count, whole.worse_than_requested) == (90, True)
    assert not found.warnings


def test_gpus_are_counted_on_a_node(write):
    log = export(on_gpus(4), on_gpus(8, nodes=2))
    (_, found) = size(read_usage(write("log.txt", log)), "memory").allocations
    assert (found.category, found.gpus, found.part_of) == ("train", 4, None)


@pytest.mark.parametrize(
    ("gpus", "names"),
    [
        ([0, 2, None], ["a (2 GPUs)", "a (GPUs unknown)", "a (no GPU)"]),
        ([2, 2, None], ["a"]),
        (["t4", "a100", "t4"], ["a"]),
    ],
)
def test_a_table_may_give_gpus(gpus, names):
    usage = usage_from_columns(category="aaa", gpus=gpus, memory=[5] * 3, wall_time=[1] * 3)
    assert [a.category for a in size(usage, last=5).allocations[1:]] == names


def test_worse_advice_says_so_wherever_it_is_shown(elastic, write):
    rows = "".join(f"a,{mb},{mb + 100},60\n" for mb in (1000, 2000, 9000) * 10)
    log = write("log.csv", "category,memory,requested_memory,wall_time\n" + rows)
    shown = elastic("size", log, "--report", "page.html")
    assert shown.out.splitlines()[0].endswith("more than today's requests.")
    assert "worse than today" in shown.err
    assert "worse than today" in Path("page.html").read_text()
    assert elastic("size", log, "--json").json[1]["worse_than_requested"] is True
    assert "wastes more memory than" in elastic("size", log, "--emit", "slurm").out


@given(
    tasks=st.lists(
        st.tuples(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([1, 4])),
        min_size=1,
        max_size=30,
    ),
    mode=st.sampled_from([None, "waste", "throughput", "fixed"]),
)
def test_advice_is_never_worse_in_silence(tasks, mode):
    peaks, asked, gpus = zip(*tasks, strict=True)
    columns = {"category": "a" * len(tasks), "wall_time": [60] * len(tasks)}
    usage = usage_from_columns(memory=peaks, requested_memory=asked, gpus=gpus, **columns)
    found = size(usage, mode=mode)
    is_worse = any(
        scores.recommended.waste_pct > scores.requested.waste_pct + 0.05
        for a in found.allocations[1:]
        for scores in filter(None, (a.in_sample, a.held_out))
    )
    assert any("worse than today" in warning for warning in found.warnings) == is_worse


@pytest.mark.parametrize("small", [200, 0])
def test_a_first_try_under_a_kill_is_explained(small, elastic, write):
    rows = "a,1000,4096,60,COMPLETED\n" * small + "a,6000,8192,60,COMPLETED\n" * 25
    header = "category,memory,requested_memory,wall_time,state\n"
    log = write("log.csv", header + rows + "a,4000,4096,60,OUT_OF_MEMORY\n")
    found = elastic("size", log, "--json").json[1]
    assert (found["killed_at"], found["usual_request"]) == (4096, 4096 if small else 8192)
    elastic("size", log, "--report", "page.html")
    is_explained = "a task was killed at 4,096 MB" in Path("page.html").read_text()
    assert is_explained == (found["first_allocation"] <= 4096) == bool(small)
    if is_explained:
        assert found["waste_pct"] < found["above_kills"]["waste_pct"]
