"""A model's files by name, in a folder or on the Hugging Face hub."""

import contextlib
from abc import ABC, abstractmethod
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub

from catlass_ep._base.cache import cache_dir
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import check_stays_inside, inside, naming_full_disk
from catlass_ep._base.hub_errors import explained, status_of
from catlass_ep._model.gguf_files import check_names_its_type

ADAPTER_CONFIG = "adapter_config.json"


class Location(ABC):
    name: str

    @abstractmethod
    def find(self, file: str) -> Path | None: ...

    def check_absent(self, *files: str) -> None:  # noqa: B027
        """For files that were not found, and that would change the export if the model has them."""

    def need(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            self.check_absent(file)
            raise InputError(
                f"{self.name} has no {file}; a Hugging Face checkpoint in safetensors form is needed"
            )
        return path


class Folder(Location):
    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        path = inside(Path(self.name), file)
        if not path.is_file():
            return None
        # Weights are often links to another disk, and no other kind of file passes for them.
        if path.suffix != ".safetensors":
            check_stays_inside(Path(self.name), path)
        return path


class HubModel(Location):
    """Fetches files into huggingface_hub's own cache, all from one commit. Without the hub, that must do."""

    def __init__(self, name: str, commit: str | None = None) -> None:
        self.name = name
        self._commit = commit
        self._failure = ""
        self._found: dict[str, Path | None] = {}
        try:
            # Asked once, since each download would wait for a hub that is down.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=commit))
        except Exception as error:  # the errors of the network share no base class with the hub's
            self._failure = "" if status_of(error) == HTTPStatus.NOT_FOUND else explained(error)
        try:
            self.need("config.json")
        except InputError:
            with contextlib.suppress(InputError):
                self.need(ADAPTER_CONFIG)
            if not self._found.get(ADAPTER_CONFIG):
                raise

    def find(self, file: str) -> Path | None:
        """Each file is asked for once, since a missing one costs a request every time."""
        if file not in self._found:
            self._found[file] = self._fetch(file)
        return self._found[file]

    def need(self, file: str) -> Path:
        try:
            return super().need(file)
        except InputError:
            # Some repositories of GGUF files have a config.json, but none has safetensors.
            if not self._failure and file in ("config.json", "model.safetensors"):
                check_names_its_type(self.name)
            raise

    def _fetch(self, file: str) -> Path | None:
        inside(Path(self.name), file)
        try:
            with naming_full_disk(Path(hub.constants.HF_HUB_CACHE)):
                path = Path(
                    hub.hf_hub_download(
                        self.name, file, revision=self._commit, local_files_only=bool(self._failure)
                    )
                )
        except Exception as error:  # as above
            if self._commit and self._failure:
                return None
            if self._commit and status_of(error) == HTTPStatus.NOT_FOUND:
                self._remember_absent(file)
                return None
            raise InputError(
                f"there is no folder '{self.name}', and the Hugging Face hub did not give its {file}: "
                f"{self._failure or explained(error)}"
            ) from None
        self._commit = path.parents[file.count("/")].name
        return path

    def check_absent(self, *files: str) -> None:
        if self._failure and (missing := [file for file in files if not self._is_known_absent(file)]):
            raise InputError(
                f"the hub's cache lacks {' and '.join(missing)} of {self.name}, and the hub cannot be asked: "
                f"{self._failure}; export it once with the hub in reach, or give a folder"
            )

    def _absence_mark(self, file: str) -> Path:
        return cache_dir() / "absent" / self.name / str(self._commit) / file

    def _remember_absent(self, file: str) -> None:
        """huggingface_hub does so itself, but not when a mirror answers with a plain 404."""
        with contextlib.suppress(OSError):
            self._absence_mark(file).parent.mkdir(parents=True, exist_ok=True)
            self._absence_mark(file).touch()

    def _is_known_absent(self, file: str) -> bool:
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            return all(
                entry.path != file for entry in hub.get_cached_repo_tree(self.name, revision=self._commit)
            )
        cached = hub.try_to_load_from_cache(self.name, file, revision=self._commit)
        return cached is hub._CACHED_NO_EXIST or self._absence_mark(file).exists()
