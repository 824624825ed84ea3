"""`fit`, `advise` and `size` on the public measurements and usage logs."""

import pandas as pd
import pytest
from public_files import files, name_of

pytestmark = pytest.mark.real

TABLES = "*/measurements/*.csv", "pollux/sparse/*.csv", "scaling/*/*.csv"


def each(*patterns):
    return pytest.mark.parametrize("path", files(*patterns), ids=name_of)


@each(*TABLES)
def test_a_table_is_fitted_and_advised_on(elastic, path):
    table = pd.read_csv(path)
    is_wide = "gpus" not in table
    options = ["--gpus-per-node", 8] if is_wide else []
    fitted = elastic("fit", path, "--name", "it", "--report", "fit.html", *options)
    assert fitted.status == 0, fitted.err
    coverage = elastic("show", "it", "--json").json["coverage"]
    most_gpus = max(coverage["max_gpus_on_one_node"], coverage["max_gpus_across_nodes"])
    if is_wide:
        measured = (table.iloc[:, 1:] > 0).any()
        assert most_gpus == max(map(int, measured.index[measured]))
    else:
        assert (most_gpus, coverage["max_nodes"]) == (
            table.gpus.max(),
            table.nodes.max(),
        )
    advised = elastic("advise", "it", "--samples", "1e8", "--report", "advice.html")
    assert advised.status == 0, advised.err


@each("nccl/*")
def test_a_network_log_extends_a_one_gpu_table_or_is_refused(elastic, write, path):
    table = write(
        "one.csv", "gpus,nodes,local_batch,step_time\n1,1,8,0.1\n1,1,32,0.3\n1,1,64,0.6\n"
    )
    fitted = elastic("fit", table, "--parameters", "25.6M", "--network", path)
    if "all-gather" in path.name:
        assert fitted.refused(path.name, "all-reduce")
    else:
        assert fitted.status == 0, fitted.err
        assert path.name in elastic("advise", "one", "--samples", "1e8").out


@each("llm/*", "deadlines/workloads/*", "pollux/published.csv")
def test_a_table_of_something_else_is_refused(elastic, path):
    assert elastic("fit", path).refused(path.name)


@each("sizing/*")
def test_a_usage_log_is_sized_or_refused(elastic, path):
    sized = elastic("size", path, "--report", "page.html")
    assert sized.status == 0 or (path.name == "expected.csv" and sized.refused(path.name))


@each("sizing/bioblast.csv")
def test_the_counts_and_peaks_of_tasks_are_those_of_pandas(elastic, path):
    by_category = pd.read_csv(path).groupby("category").memory.agg(["count", "max"])
    allocations = elastic("size", path, "--json").json
    found = {
        one["category"]: (one["count"], one["largest_peak"])
        for one in allocations
        if one["resource"] == "memory"
    }
    assert {name: found[name] for name in by_category.index} == {
        name: tuple(row) for name, row in by_category.iterrows()
    }
