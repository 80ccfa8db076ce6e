"""Readers for users' tables in every supported format."""

from harness.data.readers.columns import Columns, TableSchema, as_text, normalize_name, parse_scalar
from harness.data.readers.table import Source, Table

__all__ = ["Columns", "Source", "Table", "TableSchema", "as_text", "normalize_name", "parse_scalar"]
