"""Users' tables, as they really save them. Every reader of CSV goes through here."""

from elastic.common.tables.cells import Bools, Floats, Ints
from elastic.common.tables.layout import read_table
from elastic.common.tables.table import Table, nan_as_none
from elastic.common.tables.writer import write_table

__all__ = ["Bools", "Floats", "Ints", "Table", "nan_as_none", "read_table", "write_table"]
