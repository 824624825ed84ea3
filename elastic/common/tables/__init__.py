"""Reading and writing CSV as people really save it. Every reader of CSV goes through here.

`layout` finds a file's header and rows, `headings` matches its columns to ours, and a `Table`
parses their cells, with errors that name the line and the column.
"""

from elastic.common.tables.cells import Bools, Floats, Ints
from elastic.common.tables.layout import read_table, write_table
from elastic.common.tables.table import Table, nan_as_none, zero_as_nan

__all__ = [
    "Bools",
    "Floats",
    "Ints",
    "Table",
    "nan_as_none",
    "read_table",
    "write_table",
    "zero_as_nan",
]
