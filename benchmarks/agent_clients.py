"""Gives four clients five tasks each, and prints the outcome of each as a line of JSON.

A task is solved if the model calls its tool exactly once, with the right argument, and answers from that.
tool_loops.py runs this file in a venv that has the clients: python agent_clients.py URL [--no-reasoning]
"""

import argparse
import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import agents
import langchain.agents
import langchain_openai
import openai
import pydantic
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

MOST_TURNS = 4
SAMPLING: dict[str, Any] = {"temperature": 0.6, "top_p": 0.95, "max_tokens": 1024}


class Finding(pydantic.BaseModel):
    """The answer to the user's question."""

    subject: str
    number: int


@dataclass
class Task:
    question: str
    tool_name: str
    description: str
    argument: str
    number: int  # what the tool returns; no model could know it
    is_typed: bool
    calls: list[str] = field(default_factory=list)

    def tool(self) -> Callable[..., str]:
        def function(name: str) -> str:
            self.calls.append(name)
            return json.dumps({"name": name, "value": self.number})

        function.__name__ = self.tool_name
        function.__doc__ = self.description
        return function

    def is_solved(self, answer: object) -> bool:
        has_number = isinstance(answer, Finding) and answer.number == self.number
        is_right = has_number if self.is_typed else str(self.number) in str(answer)
        return is_right and len(self.calls) == 1 and self.argument.lower() in self.calls[0].lower()


def tasks() -> list[Task]:
    return [
        Task(
            "How warm is it in Oslo?",
            "get_temperature",
            "A city's temperature in Celsius.",
            "Oslo",
            17,
            False,
        ),
        Task(
            "How many hammers are in stock?", "count_stock", "The stock of an article.", "hammer", 342, False
        ),
        Task("What is the price of a lamp?", "get_price", "An article's price in euros.", "lamp", 89, True),
        Task("How deep is Lake Tovra?", "get_depth", "A lake's depth in metres.", "Tovra", 213, True),
        Task("Which room is Sales in?", "find_room", "The room number of a department.", "Sales", 508, True),
    ]


@dataclass(frozen=True)
class Server:
    client: openai.AsyncOpenAI
    extra_body: dict[str, Any]


async def with_openai(server: Server, task: Task) -> object:
    parameters = {
        "type": "object",
        "properties": {"name": {"type": "string"}},
        "required": ["name"],
        "additionalProperties": False,
    }
    function = {
        "name": task.tool_name,
        "description": task.description,
        "parameters": parameters,
        "strict": True,
    }
    messages: list[Any] = [{"role": "user", "content": task.question}]
    settings: dict[str, Any] = SAMPLING | {
        "tools": [{"type": "function", "function": function}],
        "extra_body": server.extra_body,
    }
    if task.is_typed:
        settings["response_format"] = Finding
    for _ in range(MOST_TURNS):
        async with server.client.chat.completions.stream(
            model="model", messages=messages, **settings
        ) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        if not message.tool_calls:
            return message.parsed or message.content
        messages.append(message)
        for call in message.tool_calls:
            result = task.tool()(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


async def with_langchain(server: Server, task: Task) -> object:
    url = str(server.client.base_url)
    model = langchain_openai.ChatOpenAI(
        model="model", base_url=url, api_key="none", max_retries=0, extra_body=server.extra_body, **SAMPLING
    )
    agent = langchain.agents.create_agent(
        model, [task.tool()], response_format=Finding if task.is_typed else None
    )
    messages = [{"role": "user", "content": task.question}]
    state = await agent.ainvoke({"messages": messages}, {"recursion_limit": 2 * MOST_TURNS})
    return state.get("structured_response") or state["messages"][-1].content


async def with_pydantic_ai(server: Server, task: Task) -> object:
    agent = pydantic_ai.Agent(
        OpenAIChatModel("model", provider=OpenAIProvider(openai_client=server.client)),
        tools=[task.tool()],
        output_type=Finding if task.is_typed else str,
        model_settings=SAMPLING | {"extra_body": server.extra_body},
    )
    limits = pydantic_ai.UsageLimits(request_limit=MOST_TURNS)
    return (await agent.run(task.question, usage_limits=limits)).output


async def with_agents_sdk(server: Server, task: Task) -> object:
    agent = agents.Agent(
        "Assistant",
        tools=[agents.function_tool(task.tool())],
        model=agents.OpenAIChatCompletionsModel("model", server.client),
        model_settings=agents.ModelSettings(extra_body=server.extra_body, **SAMPLING),
        output_type=Finding if task.is_typed else None,
    )
    return (await agents.Runner.run(agent, task.question, max_turns=MOST_TURNS)).final_output


CLIENTS = {
    "openai": with_openai,
    "LangChain": with_langchain,
    "pydantic-ai": with_pydantic_ai,
    "Agents SDK": with_agents_sdk,
}


async def report(name: str, task: Task, answering: Awaitable[object]) -> None:
    try:
        answer = await answering
    except Exception as error:  # each client has errors of its own
        answer = error
    is_solved = not isinstance(answer, Exception) and task.is_solved(answer)
    outcome = {"client": name, "typed": task.is_typed, "solved": is_solved, "calls": task.calls}
    print(json.dumps(outcome | {"answer": repr(answer)[:200]}), flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--no-reasoning", action="store_true")
    arguments = parser.parse_args()
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=arguments.url, api_key="none", max_retries=0, timeout=3600)
    server = Server(
        client, {"chat_template_kwargs": {"enable_thinking": False}} if arguments.no_reasoning else {}
    )
    runs = [report(name, task, run(server, task)) for name, run in CLIENTS.items() for task in tasks()]
    await asyncio.gather(*runs)


if __name__ == "__main__":
    asyncio.run(main())
