"""Log formats, one reader a file. The content says which it is, never the file's name."""

import json
import re
from typing import TextIO

from elastic.errors import InputError
from elastic.tables.layout import Layout, find_layout, read_rows
from elastic.traces.formats import alibaba, sacct, swf, swim
from elastic.traces.formats.log import Log
from elastic.traces.options import LogOptions

_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\[\]])')
_TOP_CHARACTERS = 2**16


def read_log(source: str, stream: TextIO, options: LogOptions) -> Log:
    top = stream.read(_TOP_CHARACTERS)
    stream.seek(0)
    if _JSON.match(top):
        return _read_json(source, stream, options)
    if not options.columns and swf.recognises(top):
        return swf.read(source, stream, options)
    if not options.columns and swim.recognises(top):
        return swim.read(source, stream, options)
    if not options.columns and alibaba.recognises(top):
        return alibaba.read(source, stream, options)
    sacct.refuse_fixed_width(source, top)

    headings = options.headings()
    known = headings.known() | options.headings(sacct.SPELLINGS).known()
    layout = find_layout(source, stream, known, options.columns)
    if sacct.recognises(layout.header):
        return sacct.read(source, stream, layout, options)
    if len(headings.locate(source, layout.header)) < 2 and not options.columns:
        _refuse_headless(source, find_layout(source, stream, known=()))
    return Log(read_rows(source, stream, layout, headings))


def _refuse_headless(source: str, first: Layout) -> None:
    if sum(cell.strip()[:1].isdigit() for cell in first.header) >= 2:
        raise InputError(
            f"{source}: there is no header, and line {first.header_line} has {len(first.header)} "
            "fields. Name them all, in order, with --columns A,B,C (for sacct, the list that "
            "--format was given)."
        )


def _read_json(source: str, stream: TextIO, options: LogOptions) -> Log:
    from elastic.traces.formats import philly, sacct_json

    try:
        content = json.load(stream)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{source}: the JSON is truncated or damaged ({error}). Export it again, in one piece."
        ) from None
    if sacct_json.recognises(content):
        return sacct.jobs_in(
            sacct_json.read_rows(source, content, options.headings(sacct.SPELLINGS))
        )
    if philly.recognises(content):
        return philly.read(source, content, options)
    raise InputError(
        f"{source}: this JSON is neither from `sacct --json` nor a list of Philly's jobs. "
        "Save it as CSV, with at least submit_time, duration and gpus."
    )
