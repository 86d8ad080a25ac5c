"""Splits a file of prompts into records. It is plain text, JSON Lines, a JSON array or a table."""

import json
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_text
from catlass_ep._tools.batch.record import Record
from catlass_ep._tools.batch.table import has_header, read_table

_MAX_BYTES = 1 << 30
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_SAMPLED_LINES = 20


def read_records(path: Path) -> list[Record]:
    # Files that were joined have a byte order mark where each began.
    text = read_text(path, _MAX_BYTES).replace("\n\ufeff", "\n")
    records = _split(path, text) if text.strip() else []
    if not records:
        raise InputError(f"{path} holds no prompt")
    return records


def _split(path: Path, text: str) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        return read_table(path, text)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    sample = [line for _, line in lines[:_SAMPLED_LINES]]
    if (items := _document(path, text, sample)) is not None:
        return [Record(number, json.dumps(item), True) for number, item in enumerate(items, 1)]
    is_json = suffix in _JSON_SUFFIXES or 2 * sum(map(_is_object, sample)) >= len(sample)
    if not is_json and has_header(sample[0]):
        return read_table(path, text)
    return [Record(number, line, is_json) for number, line in lines]


def _document(path: Path, text: str, sample: list[str]) -> list[object] | None:
    """The items of a file that is one JSON array, or one object over several lines. Otherwise None."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        has_json_lines = 2 * sum(map(_is_json, sample)) >= len(sample)
        if sample[0].strip() == "[" or (path.suffix.lower() == ".json" and not has_json_lines):
            raise InputError(f"{path} is not valid JSON: {error}") from None
        return None
    return content if isinstance(content, list) else [content] if len(sample) > 1 else None


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_object(line: str) -> bool:
    return line.lstrip().startswith("{") and _is_json(line)
