"""Marks each part of a conversation with a tag, so that a prompt shows which parts have reached it."""

import re
from dataclasses import replace
from typing import Any

from catlass_ep._model.messages import Conversation, Message

# Only letters and digits, so that it survives JSON, trimming and a change of case.
TAG = re.compile(r"q7q\d+q7q", re.IGNORECASE)


class TaggedConversation:
    def __init__(self, conversation: Conversation) -> None:
        self._parts: dict[str, str] = {}  # a description of each tag's part
        messages = [self._message(index, message) for index, message in enumerate(conversation.messages)]
        self.conversation = replace(
            conversation, messages=messages, tools=list(map(self._tool, conversation.tools))
        )

    def missing_from(self, prompt: str) -> list[str]:
        found = {tag.lower() for tag in TAG.findall(prompt)}
        return [part for tag, part in self._parts.items() if tag not in found]

    def _new_tag(self, part: str) -> str:
        tag = f"q7q{len(self._parts)}q7q"
        self._parts[tag] = part
        return tag

    def _message(self, index: int, message: Message) -> Message:
        name = f"message {index + 1} (role {message['role']!r:.40})"
        content = message["content"]
        tagged = dict(message)
        if isinstance(content, list):
            tagged["content"] = [{**part, "text": part["text"] + self._new_tag(name)} for part in content]
        elif content:
            tagged["content"] = content + self._new_tag(name)
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call, name) for call in message["tool_calls"]]
        return tagged

    def _call(self, call: Message, message_name: str) -> Message:
        function = call["function"]
        tag = self._new_tag(f"the call of {function['name']!r:.40} in {message_name}")
        return {**call, "function": {**function, "arguments": {**function["arguments"], "q7q": tag}}}

    def _tool(self, tool: Any) -> Any:
        name = tool["function"]["name"]
        return {
            **tool,
            "function": {**tool["function"], "name": name + self._new_tag(f"the tool {name!r:.40}")},
        }
