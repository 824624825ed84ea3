"""Damaging a log at random. Set FUZZ_ROUNDS for a longer run of the tests that do."""

import json
import os
import re

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
CELLS = [
    *("", "-", "0", "-1", "0.5", "1e-320", "1e17", "1e400", "nan", "inf", "9" * 19, "9" * 5000),
    *("1K", "9E", "16777216T", "0n", "1-", "99999999-00:00:00", "00:00:00", "INVALID", "Unknown"),
    *("0001-01-01", "1.batch", "FAILED", "gres/gpu=" + "9" * 400, "²", "٣", "\0", '"', "\n", "|"),
]
VALUES = [None, True, -1, 0, 0.5, 2**32 - 2, 2**63, 2**64, 10**400, "", "x", "a|b,c=d", [], {}]
VALUES += [[[]], {"set": True}, {"set": True, "number": [1]}, float("nan"), float("inf"), "\ud800"]


def damaged_text(text, draw):
    parts = re.split(draw.choice([r"([|,\t\n])", r"([|,\t\n=:])", r"([ ;=:+\n])", r"(\n)"]), text)
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(0, len(parts), 2)
        parts[at] = draw.choice(CELLS if draw.random() < 0.7 else parts)
    return "".join(parts)[: draw.randrange(len(text)) if draw.random() < 0.05 else None]


def damaged_json(text, draw):
    def places(node):
        keys = node if isinstance(node, dict) else range(len(node)) if type(node) is list else ()
        return [place for key in keys for place in [(node, key), *places(node[key])]]

    content = json.loads(text)
    for node, key in draw.sample(places(content), draw.randint(1, 3)):
        node[key] = draw.choice(VALUES)
    return json.dumps(content)
