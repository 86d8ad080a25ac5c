"""Prints results as Markdown for docs/performance.md, and keeps the score of their targets."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


def model_name(model: str) -> str:
    return Path(model).name.removesuffix("-Instruct").replace("-shapes", "'s shapes")


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |".replace("  ", " "), flush=True)


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print_row(row)


class Targets:
    def __init__(self) -> None:
        self._rows: list[list[str]] = []
        self._is_all_met = True

    def add(self, case: str, found: str, target: str, is_met: bool) -> None:
        self._rows.append([case, found, target, "met" if is_met else "MISSED"])
        self._is_all_met &= is_met

    def at_least(self, case: str, found: float, target: float) -> None:
        self.add(case, f"{found:.2f}", f"at least {target}", found >= target)

    def at_most(self, case: str, found: float, target: float) -> None:
        self.add(case, f"{found:.2f}", f"at most {target}", found <= target)

    def print_and_exit(self) -> None:
        """The status is 1 if a target is missed."""
        print_markdown(["Case", "Found", "Target", "Verdict"], self._rows)
        sys.exit(0 if self._is_all_met else 1)
