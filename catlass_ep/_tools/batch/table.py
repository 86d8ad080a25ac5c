"""Reads prompts from CSV, as spreadsheets write it."""

import contextlib
import csv
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._tools.batch.record import FIELDS, Record, field_named

_SEPARATORS = ",;\t|"
# A table of one column does not show its separator, and leaves the others unquoted. No text holds this one.
_NO_SEPARATOR = "\0"
_MOST_TITLE_LINES = 20


def has_header(line: str) -> bool:
    """Whether the line names several columns, one of which holds the prompts."""
    return _separator_of(line) not in (None, _NO_SEPARATOR)


def read_table(path: Path, text: str) -> list[Record]:
    """Rows above the header, such as a title, and empty rows are skipped, but counted."""
    lines = io.StringIO(text)
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), 1):
        if separator := _separator_of(line):
            is_spaced = f"{separator} " in line
            rows = _rows(path, itertools.chain([line], lines), number, separator, is_spaced)
            return list(_records(path, rows, is_spaced))
    found = text.strip().partition("\n")[0][:80]
    raise InputError(
        f"{path} starts with {found!r}, but needs a header with a column named prompt; "
        "a file with just one prompt on each line should end in .txt"
    )


def _separator_of(line: str) -> str | None:
    """None unless the line is the header."""
    for separator in _NO_SEPARATOR + _SEPARATORS:
        if any(cell.strip(' "\n').lower() in ("prompt", "messages") for cell in line.split(separator)):
            return separator
    return None


def _rows(
    path: Path, lines: Iterator[str], number: int, separator: str, is_spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    # The default refuses a cell of more than 128 KiB.
    previous = csv.field_size_limit(2**31 - 1)
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True):
            yield number, cells
            number += 1
    except csv.Error as error:
        raise InputError(
            f'row {number} of {path} is not valid CSV ({error}); a quoted cell writes a quote as ""'
        ) from None
    finally:
        csv.field_size_limit(previous)


def _records(path: Path, rows: Iterator[tuple[int, list[str]]], is_spaced: bool) -> Iterator[Record]:
    _, header = next(rows)
    names = [field_named(cell) or cell.strip() or f"column {i}" for i, cell in enumerate(header, 1)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{path} has two columns named {twice!r}; rename one")
    for number, cells in rows:
        # Joined files repeat their header.
        if cells == header or not "".join(cells).strip():
            continue
        if "".join(cells[len(names) :]).strip():
            problem = f"it has {len(cells)} cells for {len(names)} columns; put the prompt in double quotes"
            yield Record(number, json.dumps(cells), True, problem)
            continue
        padded = itertools.zip_longest(names, header, cells[: len(names)], fillvalue="")
        content = {
            name: _value(name, cell.rstrip(" ") if is_spaced else cell)
            for name, title, cell in padded
            if title.strip() or cell.strip()
        }
        yield Record(number, json.dumps(content), True)


def _value(name: str, cell: str) -> Any:
    """A cell that does not parse stays text, and the record's own check names it."""
    if name in FIELDS and not cell.strip():
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if name in ("messages", "stop", "image") and isinstance(items := json.loads(cell), list):
            return items
    return cell
