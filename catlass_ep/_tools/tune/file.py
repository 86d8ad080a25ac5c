"""The text of a tuning file. csrc/registry/tuning.cpp reads it."""

import string
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.tune.contest import Contest

_VERSION = 2
_PLAIN_MARKS = string.punctuation.replace("%", "")


def kernels_text(isa: str, contests: Sequence[Contest]) -> str:
    ordered = sorted(contests, key=lambda contest: (contest.signature, contest.rows))
    return _text(isa, [f"use {contest.winner()} {contest.rows} {contest.signature}" for contest in ordered])


def precisions_text(isa: str, precisions: Mapping[str, str]) -> str:
    """``precisions`` are by node."""
    return _text(isa, [f"weights {name} {quote(node, _PLAIN_MARKS)}" for node, name in precisions.items()])


def _text(isa: str, lines: list[str]) -> str:
    return "\n".join([f"catlass_ep_tuning {_VERSION}", f"cpu {cpu_name()}", f"isa {isa}", *lines, "end", ""])
