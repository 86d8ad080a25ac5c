"""The folder in which we keep what is slow to make, and the graphs there that read a GGUF file in place."""

import os
from pathlib import Path

# Marks an entry of the cache whose graph reads a GGUF file. It names the file's parts and their versions.
SOURCE_FILE = "source.json"
# The session's config entry that says where the weights of a model that is given as bytes lie.
WEIGHTS_FOLDER_KEY = "session.model_external_initializers_file_folder_path"


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "catlass_ep"
    return Path(os.environ.get("CATLASS_EP_CACHE") or default)


def lock_file(name: str) -> Path:
    """It lies apart from what it guards, so that this can be deleted while the lock is held."""
    return cache_dir() / "locks" / f"{name}.lock"


def is_linked_entry(folder: Path) -> bool:
    """Only the cache's own entries may read weights elsewhere. Any other folder may come from a stranger."""
    return (folder / SOURCE_FILE).is_file() and folder.resolve().parent == cache_dir().resolve()


def weights_root(graph: Path) -> Path:
    """The folder from which a graph's names of weight files start."""
    return Path(graph.resolve().anchor) if is_linked_entry(graph.parent) else graph.parent
