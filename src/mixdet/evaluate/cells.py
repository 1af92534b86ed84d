"""Escaping CSV fields against formula injection and automatic conversion by spreadsheets.

A name that would be parsed as a formula, a date or a number gets a leading apostrophe. Integers
such as 7 round-trip through a spreadsheet, and are not escaped.
"""

import re

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_SAFE_INTEGER = re.compile("0|[1-9][0-9]{0,10}")
_UNSAFE_FIELD = re.compile(
    rf"""
      [-=+@].*                                    # a formula
    | \s.* | .*\s                                 # spaces, which reading would trim
    | (?=.*\d) (?:[-+\d\s.,:/%$€£()et]|[ap]m)+    # a number, an amount, a date or a time
    | (?=.*\d) [-\d\s./]* {_MONTH} [-\d\s.,/]*    # a date in words
    | true | false
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def escape_csv_field(name: str) -> str:
    """Return the CSV field for `name`."""
    return f"'{name}" if _needs_escaping(name) else name


def from_cell(cell: str) -> str:
    """Return the name in `cell`: the inverse of `escape_csv_field`. Unescaped cells are trimmed."""
    return cell[1:] if cell.startswith("'") and _needs_escaping(cell) else cell.strip()


def _needs_escaping(name: str) -> bool:
    # A name that looks escaped is escaped again, so that it keeps its apostrophe.
    unescaped = name.lstrip("'")
    return bool(_UNSAFE_FIELD.fullmatch(unescaped)) and not _SAFE_INTEGER.fullmatch(unescaped)
