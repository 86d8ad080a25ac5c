"""Encodes a conversation that has images. Only their sizes are read, and no pixel is decoded."""

from functools import partial
from pathlib import Path

import numpy as np

from catlass_ep._base.errors import ContextLengthError, InputError
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.step import PromptImage, PromptInputs
from catlass_ep._engine.vision import Vision
from catlass_ep._model.graph_names import AHEAD, PLACES
from catlass_ep._model.images.pictures import open_pictures
from catlass_ep._model.messages import Conversation
from catlass_ep._model.tokenizer import Tokenizer


def encode_with_images(
    conversation: Conversation, folder: Path | None, tokenizer: Tokenizer, runner: Runner, vision: Vision
) -> tuple[list[int], PromptInputs]:
    settings = vision.settings
    pictures = open_pictures(conversation.images, folder)
    plans = [settings.pixels.plan(picture.size) for picture in pictures]
    grids = [settings.pixels.tokens_across(plan.sizes[-1]) for plan in plans]
    counts = [
        (plan.rows * plan.columns + 1) * columns * rows
        for plan, (columns, rows) in zip(plans, grids, strict=True)
    ]
    if sum(counts) > runner.folder.context:
        raise ContextLengthError(
            f"the images take {sum(counts)} tokens, but the model's context holds {runner.folder.context}"
        )
    texts = [settings.text.of(plan, *grid) for plan, grid in zip(plans, grids, strict=True)]
    order: list[int] = []

    def fill_in(prompt: str) -> str:
        prompt, order[:] = settings.text.filled_in(prompt, texts)
        return prompt

    ids = np.array(tokenizer.encode_chat(conversation, fill_in))
    placeholders = np.flatnonzero(ids == settings.placeholder_id)
    ends = np.cumsum([counts[index] for index in order])
    if len(placeholders) != ends[-1]:
        raise InputError(
            f"the prompt has the token {settings.text.placeholder} {len(placeholders)} times, but its images "
            f"need {ends[-1]}; the tokenizer of {runner.folder.path} must keep it as a special token"
        )
    ids[placeholders] = settings.stand_in_id
    images = [
        PromptImage(indices.tolist(), pictures[index].digest, partial(vision.embeddings, pictures[index]))
        for index, indices in zip(order, np.split(placeholders, ends[:-1]), strict=True)
    ]
    inputs = PromptInputs(images=images)
    if runner.takes(AHEAD):
        ahead = {index: image.end - 1 - index for image in images for index in image.indices}
        inputs = inputs._replace(ahead=ahead)
    if runner.takes(PLACES):
        inputs = _with_places(inputs, [grids[index] for index in order], len(ids))
    return ids.tolist(), inputs


def _with_places(inputs: PromptInputs, grids: list[tuple[int, int]], length: int) -> PromptInputs:
    """All of an image's tokens have one position. The text after it goes on past its rows and its columns."""
    steps = np.ones(length, np.int64)
    places: dict[int, tuple[int, int]] = {}
    for image, (columns, rows) in zip(inputs.images, grids, strict=True):
        steps[image.indices] = 0
        steps[image.end - 1] = max(columns, rows)
        places |= {index: divmod(number, columns) for number, index in enumerate(image.indices)}
    return inputs._replace(positions=(steps.cumsum() - steps).tolist(), places=places)
