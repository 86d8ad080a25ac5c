"""Translates the body of a request to /v1/responses into a ``ChatInput``."""

from collections.abc import Iterator, Sequence

from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._model.messages import as_paragraphs
from catlass_ep._serve.blocks import unsealed
from catlass_ep._serve.history import History, Part, function_tool, image_part
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.openai.responses.body import (
    AllowedTools,
    ChosenFunction,
    Function,
    FunctionCall,
    FunctionCallOutput,
    FunctionName,
    Image,
    Message,
    Namespace,
    Reasoning,
    ResponseBody,
    Text,
)


def chat_input(body: ResponseBody) -> ChatInput:
    choice: str | ChosenFunction | AllowedTools = body.tool_choice
    allowed = None
    if isinstance(choice, AllowedTools):
        allowed = list(map(_full_name, choice.tools))
        choice = choice.mode
    elif isinstance(choice, ChosenFunction):
        choice = _full_name(choice)
    variables = {"verbosity": body.text.verbosity} if body.text.verbosity else {}
    return ChatInput(
        messages=_messages(body),
        tools=[
            function_tool(_full_name(name), function.description, function.parameters, function.strict)
            for name, function in _functions(body)
        ],
        tool_choice=choice,
        allowed_tools=allowed,
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=variables | body.chat_template_kwargs,
        reasoning_effort=body.reasoning.effort,
    )


def function_names(body: ResponseBody) -> dict[str, FunctionName]:
    """The client's name for each function, by the name that the model calls it."""
    return {_full_name(name): name for name, _ in _functions(body)}


def _full_name(function: FunctionName) -> str:
    """Templates know no namespaces, so the model sees a function's namespace as a part of its name."""
    return f"{function.namespace}.{function.name}" if function.namespace else function.name


def _functions(body: ResponseBody) -> Iterator[tuple[FunctionName, Function]]:
    for tool in body.tools:
        if isinstance(tool, Function):
            yield FunctionName(name=tool.name), tool
        elif isinstance(tool, Namespace):
            for index, function in enumerate(tool.tools):
                # The namespace's description is shown once, with its first function.
                description = as_paragraphs("" if index else tool.description, function.description)
                described = function.model_copy(update={"description": description})
                yield FunctionName(name=function.name, namespace=tool.name), described


def _messages(body: ResponseBody) -> list[Json]:
    history = History()
    if body.instructions:
        history.add_message("system", [body.instructions])
    for item in body.input:
        match item:
            case Message():
                history.add_message(item.role, _parts(item.content))
            case Reasoning():
                history.add_reasoning(_reasoning_text(item))
            case FunctionCall():
                history.add_call(item.call_id, _full_name(item), item.arguments)
            case FunctionCallOutput():
                history.add_result(item.call_id, _parts(item.output))
    if body.reasoning.context == "current_turn":
        history.forget_reasoning(kept_questions=1)
    return history.messages()


def _reasoning_text(item: Reasoning) -> str:
    """Clients differ in which of an item's fields they send back."""
    whole = as_paragraphs(*_texts(item.content)) or unsealed(item.encrypted_content)
    return whole or as_paragraphs(*_texts(item.summary))


def _parts(parts: Sequence[Text | Image]) -> list[Part]:
    return [part.text if isinstance(part, Text) else image_part(part.image_url) for part in parts]


def _texts(parts: Sequence[Text]) -> list[str]:
    return [part.text for part in parts]
