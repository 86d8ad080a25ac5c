"""Reads the errors of huggingface_hub, and of the network below it."""

from http import HTTPStatus


def status_of(error: BaseException) -> int | None:
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def explained(error: BaseException) -> str:
    if status_of(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            "access was denied. Check the name. For a gated or private model, ask for access on its page, "
            "and then log in with `hf auth login` or set HF_TOKEN"
        )
    return next((line for line in str(error.__cause__ or error).splitlines() if line), type(error).__name__)
