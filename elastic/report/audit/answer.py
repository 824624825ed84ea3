"""The sentences that an audit opens with."""

from collections.abc import Iterator

from elastic.audit import Audit
from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.report.audit import counted, predicted
from elastic.report.cautions import cautions, major_assumptions, major_warnings, mismatch_causes
from elastic.report.what_if import first_groups


def answer(found: Audit) -> list[str]:
    """An audit's verdict, its doubts from the gravest, and then the sentences that bear it out."""
    best = next(iter(found.recommended()), None)
    doubts = [*mismatch_causes(found), *_about_holds(found)]
    if best and best.is_harsh and not found.growth:
        doubts.append(Diagnostic("report.others_pay", WARNING, groups=first_groups(best.losers, 1)))
    doubts += [
        *major_warnings(found, found.skipped_by_reason, found.jobs),
        *major_assumptions(found),
    ]

    said = [predicted.who_loses(best)] if best and best.losers and not best.is_harsh else []
    said += [
        *counted.why_jobs_waited(found),
        *predicted.runners_up(found),
        *counted.since_last_period(found),
    ]
    if wasted := " ".join(counted.shares_wasted(found)):
        said.append(wasted)
    if found.baseline_check.matches is False:
        verdict = "The replay does not match the log. So no change is recommended."
        if found.growth:
            said.insert(0, "Nor can it say what more demand would do, or what to buy for it.")
    elif found.growth:
        verdict = predicted.growth_verdict(found, found.growth)
        said[:0] = [
            *predicted.about_growth(found),
            f"At today's demand: {predicted.top_advice(found)}",
        ]
    elif found.baseline:
        verdict = predicted.top_advice(found)
    else:
        verdict = said.pop(0)
    return [verdict, *cautions(doubts), *said]


def _about_holds(found: Audit) -> Iterator[Diagnostic]:
    if held := predicted.notable_held_share(found):
        is_inferred = found.holds == "inferred"
        yield Diagnostic("report.held_wait", WARNING, share=held, is_inferred=is_inferred)
