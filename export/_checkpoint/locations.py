"""A model's files by name, in a folder or on the Hugging Face hub."""

import contextlib
from abc import ABC, abstractmethod
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import check_stays_inside, inside, naming_full_disk
from catlass_ep._model.folder import cache_dir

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
            self._failure = "" if _status(error) == HTTPStatus.NOT_FOUND else _explain(error)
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
            if self._commit and _status(error) == HTTPStatus.NOT_FOUND:
                self._remember_absent(file)
                return None
            raise InputError(
                f"there is no folder '{self.name}', and the Hugging Face hub did not give its {file}: "
                f"{self._failure or _explain(error)}"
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


def _status(error: BaseException) -> int | None:
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _explain(error: BaseException) -> str:
    if _status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            "access was denied. Check the name. For a gated or private model, ask for access on its page, "
            "and then log in with `hf auth login` or set HF_TOKEN"
        )
    return next((line for line in str(error.__cause__ or error).splitlines() if line), type(error).__name__)
