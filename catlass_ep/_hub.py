"""Models on the Hugging Face hub."""

import os
import re
from http import HTTPStatus
from pathlib import Path

from catlass_ep._errors import InputError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """False for a folder that exists. Fails for anything that is neither."""
    if os.path.isdir(source):
        return False
    if os.path.exists(source):
        raise InputError(f"{source} is a file, but a model's folder is needed")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise InputError(f"there is no folder '{source}', and that is no hub id such as owner/name")
    return True


class HubModel:
    """Fetches files into huggingface_hub's own cache, all from one commit."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._revision: str | None = None

    def fetch(self, file: str) -> Path | None:
        """None if the model has no such file. The first file asked for must exist."""
        from huggingface_hub import constants, errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except (errors.EntryNotFoundError, OSError, ValueError) as error:
            # A mirror may answer a plain 404, without the hub's own error code.
            responses = (getattr(link, "response", None) for link in (error, error.__cause__))
            absent = any(
                getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND for response in responses
            )
            if self._revision and (absent or constants.HF_HUB_OFFLINE):
                return None
            cause = next((line for line in str(error.__cause__ or error).splitlines() if line), "")
            raise InputError(
                f"there is no folder '{self.name}', and the Hugging Face hub did not give its {file}: {cause}"
            ) from None
        self._revision = path.parents[file.count("/")].name
        return path
