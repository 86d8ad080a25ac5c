"""Counts the emulated device's memory, and the bytes that cross to and from it."""

import weakref
from dataclasses import dataclass, field

import torch


@dataclass
class Ledger:
    allocated: int = 0
    peak: int = 0
    transferred: int = 0
    _counted: set[int] = field(default_factory=set)

    def hold(self, storage: torch.UntypedStorage) -> None:
        """Views share a storage, which counts once."""
        if id(storage) not in self._counted:
            self._counted.add(id(storage))
            self.allocated += storage.nbytes()
            self.peak = max(self.peak, self.allocated)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes()).atexit = False

    def _release(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.allocated -= size


LEDGER = Ledger()
