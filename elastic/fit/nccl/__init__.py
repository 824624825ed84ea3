"""The two forms of nccl-tests' output, as runs. `elastic.fit.nccl_log` judges them."""

from elastic.fit.nccl.json_report import is_json_report, run_in_json
from elastic.fit.nccl.runs import NcclRun
from elastic.fit.nccl.table import runs_in_text

__all__ = ["NcclRun", "is_json_report", "run_in_json", "runs_in_text"]
