"""An audit in the terminal."""

from elastic.audit import Audit
from elastic.common.diagnostics import ASSUMPTION
from elastic.report import terminal
from elastic.report.audit import tables, wording

_ROWS = 8


def print_audit(found: Audit) -> None:
    for sentence in wording.answer(found):
        terminal.say(sentence, "bold")
    terminal.say("")
    terminal.say(wording.basis_of(found))
    if found.wait_shares:
        _title("Why jobs waited")
        terminal.print_table(*tables.causes(found))
    if found.changes:
        _title("What would help")
        for sentence in wording.about_ranking(found):
            terminal.say(sentence)
        terminal.print_table(*tables.changes(found, with_groups=False))
        for number, remedy in enumerate(wording.helpful(found), 1):
            notes = wording.who_loses(remedy), *wording.notes_on(found, remedy)
            terminal.say(f"{number}. {' '.join(notes)}")
            if remedy in found.recommended():
                for line in (remedy.setting or "").splitlines():
                    terminal.say(f"     {line}")
        for sentence in wording.about_the_rest(found):
            terminal.say(sentence)
        _title("What to buy")
        terminal.say(" ".join(wording.about_buying(found)))
        terminal.print_table(*tables.purchases(found))
        for sentence in wording.about_retiring(found):
            terminal.say(sentence)
    _title("Who waits, and who holds the GPUs")
    for grid in tables.groups(found, _ROWS):
        terminal.print_table(*grid)
    terminal.print_notes("Waste", wording.about_waste(found))
    terminal.print_notes(
        "For more, add these fields to sacct's --format:", wording.to_export(found)
    )
    terminal.print_notes("Assumed:", found.select(ASSUMPTION))


def _title(text: str) -> None:
    terminal.say("")
    terminal.say(text, "bold")
