"""Writes pieces on a thread of its own, so that no step waits for the disk."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep._engine.saved_prompts.folder import NewPiece, PromptFolder

# The memory of pieces that wait for a slow disk.
_MAX_WAITING_BYTES = 256 << 20


class PieceWriter:
    """Python waits for the thread as it exits, so all that was submitted gets written."""

    def __init__(self, folder: PromptFolder) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "catlass-prompt-cache")
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._has_failed = False

    def room(self) -> int:
        """How many more bytes may wait."""
        while self._waiting and self._waiting[0][0].done():
            self._waiting.popleft()
        return _MAX_WAITING_BYTES - sum(size for _, size in self._waiting)

    def submit(self, pieces: list[NewPiece]) -> None:
        # Python takes no more work for other threads once it has begun to exit.
        with suppress(RuntimeError):
            future = self._thread.submit(self._write, pieces)
            self._waiting.append((future, sum(piece.data.size for piece in pieces)))

    def wait(self) -> None:
        """Returns when all pieces are written. For tests and benchmarks."""
        self._thread.submit(lambda: None).result()

    def _write(self, pieces: list[NewPiece]) -> None:
        try:
            self._folder.write(pieces)
        except (OSError, InputError) as error:
            if not self._has_failed:
                note(f"Prompts are not being saved in {self._folder.path}, which changes no answer: {error}")
            self._has_failed = True
        else:
            self._has_failed = False
