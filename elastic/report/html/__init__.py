"""Writing each result as a page: one HTML file, with its charts, that works offline."""

from elastic.report.html.alternatives import write_advice_between_report, write_side_by_side_report
from elastic.report.html.audit import write_audit_report
from elastic.report.html.comparison import write_cluster_comparison_report, write_comparison_report
from elastic.report.html.estimate import write_estimate_report
from elastic.report.html.leaderboard import write_bench_report
from elastic.report.html.replay import write_replay_report
from elastic.report.html.scaling import write_advice_report, write_fit_report
from elastic.report.html.sizing import write_sizing_report

__all__ = [
    "write_advice_between_report",
    "write_advice_report",
    "write_audit_report",
    "write_bench_report",
    "write_cluster_comparison_report",
    "write_comparison_report",
    "write_estimate_report",
    "write_fit_report",
    "write_replay_report",
    "write_side_by_side_report",
    "write_sizing_report",
]
