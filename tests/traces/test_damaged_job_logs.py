"""Any input gives a summary or an InputError."""

import io
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from damage import ROUNDS, damaged_json, damaged_text

from elastic import InputError
from elastic.sched import inspect_trace
from elastic.traces import LogOptions, read_trace, write_trace

CASES = sorted((Path(__file__).parent / "cases").iterdir())
TOLD = [{}, {}, {"include_running": True}, {"timezone": "Europe/Berlin"}]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_summary_or_an_input_error(write, case):
    draw, text, read = random.Random(f"{case.name} {ROUNDS}"), case.read_text(), 0
    column = {"gpus": "NNodes"} if "NNodes" in text else {}
    for _ in range(ROUNDS // 2):
        damage = damaged_json if case.suffix == ".json" else damaged_text
        options = LogOptions(column, gpu_tres={1001: ""}, **draw.choice(TOLD))
        with suppress(InputError):
            trace = read_trace(write("log", damage(text, draw)), options)
            write_trace(trace, io.StringIO())
            json.dumps(inspect_trace(trace).summary(), allow_nan=False)
            read += 1
    assert read
