"""The period that an export covers, and the jobs that reach over its edges."""

from itertools import pairwise

import numpy as np

from elastic.common.tables import Floats
from elastic.sites.slurm import states
from elastic.traces.clock import Times
from elastic.traces.formats.log import Log

LISTED_TWICE = "listed twice"
_SEAM_S = 60  # one export may end at 23:59:59, and the next start at midnight
_MISSING_JOBS, _LEAST_LEAD_SHARE = 10, 0.05


def rejoin(log: Log, times: Times, duration_s: Floats) -> None:
    """Exports of adjoining periods both list a job that spans them, whole or cut by --truncate.

    The row that reaches furthest stands for the job, and gets the start of the first.
    """
    table, start_s = log.table, times.start_s
    if "job_id" not in table or "start_time" not in table:
        return
    rows_of: dict[tuple[str, ...], list[int]] = {}
    keys = zip(*map(table.text, ("cluster", "job_id", "submit_time")), strict=True)
    for row, key in enumerate(keys):
        rows_of.setdefault(key, []).append(row)
    repeated, ended = np.zeros(len(table), bool), table.text("state")
    reach_s = np.nan_to_num(np.fmax(start_s, start_s + duration_s), nan=-np.inf)
    for rows in (rows for rows in rows_of.values() if rows[1:]):
        rows.sort(key=lambda row: (reach_s[row], not np.isnan(times.end_s[row])))
        for first, then in pairwise(rows):
            is_open = ended[first].upper() == states.RUNNING and np.isnan(duration_s[first])
            is_cut = is_open or start_s[then] <= reach_s[first] + _SEAM_S
            if ended[first].upper() in states.RUN_AGAIN:
                is_cut = start_s[then] == start_s[first]
            # A job that waited through the first period has no run time there.
            repeated[first] = is_cut or not duration_s[first] > 0
            if is_cut and (earlier_s := start_s[then] - start_s[first]) > 0:
                duration_s[then] += earlier_s
                for times_s in (start_s, times.wait_s, times.eligible_s):
                    times_s[then] = times_s[first]
    log.left_out = {LISTED_TWICE: repeated, **log.left_out}


def window_start_s(submit_s: Floats, end_s: Floats) -> float | None:
    """Where an export begins, if the jobs that were alive then had been submitted long before.

    No job in it ended before that. And before it, submissions are far rarer than later on.
    """
    end_s = end_s[~np.isnan(end_s)]
    if len(end_s) < 3 or not (span_s := np.ptp(end_s)):
        return None
    early_s = np.sort(submit_s[submit_s <= end_s.min()])
    if len(early_s) < 2:
        return None
    missing = (early_s - early_s[0]) * len(end_s) / span_s / 2 - np.arange(len(early_s))
    start_s = float(early_s[missing.argmax()])
    is_clear = missing.max() >= _MISSING_JOBS and start_s - early_s[0] >= _LEAST_LEAD_SHARE * span_s
    return start_s if is_clear else None
