"""Appends a unique tag to each message, tool call and tool, to detect those that a chat template drops."""

import re
from dataclasses import replace
from typing import Any

from catlass_ep._model.messages import Conversation, Message

# A tag has only letters and digits, so it survives a template's JSON escaping, trimming and change of case.
TAG = re.compile(r"q7q\d+q7q", re.IGNORECASE)


class TaggedConversation:
    def __init__(self, conversation: Conversation) -> None:
        self._parts: dict[str, str] = {}  # tag -> how an error names the tagged part
        messages = [
            self._tagged_message(index, message) for index, message in enumerate(conversation.messages)
        ]
        self.conversation = replace(
            conversation, messages=messages, tools=list(map(self._tagged_tool, conversation.tools))
        )

    def missing_from(self, prompt: str) -> list[str]:
        found = {tag.lower() for tag in TAG.findall(prompt)}
        return [part for tag, part in self._parts.items() if tag not in found]

    def _new_tag(self, part: str) -> str:
        tag = f"q7q{len(self._parts)}q7q"
        self._parts[tag] = part
        return tag

    def _tagged_message(self, index: int, message: Message) -> Message:
        name = f"message {index + 1} (role {message['role']!r:.40})"
        content = message["content"]
        tagged = dict(message)
        if isinstance(content, list):
            tagged["content"] = [self._tagged_part(part, name) for part in content]
        elif content:
            tagged["content"] = content + self._new_tag(name)
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._tagged_call(call, name) for call in message["tool_calls"]]
        return tagged

    def _tagged_part(self, part: Message, message_name: str) -> Message:
        # A template writes its marker for an image, and the markers are counted later.
        return (
            part if part["type"] == "image" else {**part, "text": part["text"] + self._new_tag(message_name)}
        )

    def _tagged_call(self, call: Message, message_name: str) -> Message:
        function = call["function"]
        tag = self._new_tag(f"the call of {function['name']!r:.40} in {message_name}")
        return {**call, "function": {**function, "arguments": {**function["arguments"], "q7q": tag}}}

    def _tagged_tool(self, tool: Any) -> Any:
        name = tool["function"]["name"]
        tag = self._new_tag(f"the tool {name!r:.40}")
        return {**tool, "function": {**tool["function"], "name": name + tag}}
