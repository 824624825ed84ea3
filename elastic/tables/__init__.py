"""Users' tables, as they really save them. Every reader of CSV goes through here."""

from elastic.tables.cells import Bools, Floats, Ints
from elastic.tables.layout import read_table
from elastic.tables.table import Table, nan_as_none
from elastic.tables.writer import write_table

__all__ = ["Bools", "Floats", "Ints", "Table", "nan_as_none", "read_table", "write_table"]
