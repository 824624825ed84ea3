"""Log formats, one reader a file. The content says which it is, never the file's name."""

from typing import TextIO

from elastic.common.errors import InputError
from elastic.common.files import is_json, parse_json, peek
from elastic.common.tables.layout import find_layout, read_rows, refuse_headless
from elastic.sites import pbs as pbs_records
from elastic.sites.slurm import sacct as sacct_rows
from elastic.traces.formats import alibaba, pbs, sacct, swf, swim
from elastic.traces.formats.log import Log
from elastic.traces.formats.unsupported import refuse_other_schedulers
from elastic.traces.options import LogOptions


def read_log(source: str, stream: TextIO, options: LogOptions) -> Log:
    top = peek(stream)
    if not options.columns:
        refuse_other_schedulers(source, top, "submit_time, duration and gpus")
    if is_json(top):
        return _read_json(source, stream, options)
    if pbs_records.recognises(top):
        return pbs.read(source, stream, options)
    if not options.columns and swf.recognises(top):
        return swf.read(source, top, stream, options)
    if not options.columns and swim.recognises(top):
        return swim.read(source, stream, options)
    if not options.columns and alibaba.recognises(top):
        return alibaba.read(source, stream, options)
    sacct_rows.refuse_fixed_width(source, top)

    headings = options.headings()
    known = headings.known() | options.headings(sacct.SPELLINGS).known()
    layout = find_layout(source, stream, known, options.columns)
    if sacct_rows.recognises(layout.header):
        return sacct.read(source, stream, layout, options)
    if len(headings.locate(source, layout.header)) < 2 and not options.columns:
        refuse_headless(source, stream)
    return Log(read_rows(source, stream, layout, headings))


def _read_json(source: str, stream: TextIO, options: LogOptions) -> Log:
    from elastic.sites.slurm import sacct_json
    from elastic.traces.formats import philly

    content = parse_json(source, text := stream.read())
    if sacct_json.recognises(content):
        headings = options.headings(sacct.SPELLINGS)
        rows = sacct_json.read_rows(source, content, headings, steps='"gpuutil"' in text)
        return sacct.jobs_in(rows, options)
    if philly.recognises(content):
        return philly.read(source, content, options)
    raise InputError(
        f"{source}: this JSON is neither from `sacct --json` nor a list of Philly's jobs. "
        "Save it as CSV, with at least submit_time, duration and gpus."
    )
