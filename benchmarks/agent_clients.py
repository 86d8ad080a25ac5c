"""Gives five clients tasks that need several tool calls, and prints the outcome of each as a line of JSON.

Each client streams, and is told nothing but the server's address and a key. That leaves the Agents SDK and
pydantic-ai on /v1/responses, LangChain and the openai package on /v1/chat/completions, and the anthropic
package on /v1/messages. tool_loops.py runs this file in a venv that has the clients.
"""

import argparse
import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import agents
import anthropic
import langchain.agents
import openai
import pydantic
import pydantic_ai

MODEL = "model"
MOST_TURNS = 6
MOST_TOKENS = 4096  # Anthropic's API requires a limit


class Finding(pydantic.BaseModel):
    """The answer to the user's question."""

    subject: str
    number: int


class Lookup(NamedTuple):
    """A tool that knows facts which no model could know."""

    name: str
    description: str
    facts: dict[str, str | int]


@dataclass
class Task:
    """Solved if the model looks up each of the facts, and answers with ``number``."""

    question: str
    lookups: list[Lookup]
    number: int
    is_typed: bool = False
    calls: list[str] = field(default_factory=list)
    found: set[str] = field(default_factory=set)

    def tools(self) -> list[Callable[..., Any]]:
        return list(map(self._tool, self.lookups))

    def is_solved(self, answer: object) -> bool:
        has_number = isinstance(answer, Finding) and answer.number == self.number
        is_right = has_number if self.is_typed else str(self.number) in str(answer)
        return is_right and all(key in self.found for lookup in self.lookups for key in lookup.facts)

    def _tool(self, lookup: Lookup) -> Callable[..., Awaitable[str]]:
        async def function(name: str) -> str:
            self.calls.append(f"{lookup.name}({name})")
            for key, value in lookup.facts.items():
                if key.lower() in name.lower():
                    self.found.add(key)
                    return json.dumps({"name": name, "value": value})
            return json.dumps({"error": f"{name} is unknown; call {lookup.name} again with the right name"})

        function.__name__ = lookup.name
        function.__doc__ = lookup.description
        return function


def tasks() -> list[Task]:
    home = Lookup("find_city", "The city in which a person lives.", {"Ingrid": "Tromsund"})
    warmth = Lookup("get_temperature", "A city's temperature in Celsius.", {"Tromsund": 17})
    stock = Lookup("count_stock", "The stock of an article.", {"hammer": 342, "saw": 115})
    depth = Lookup("get_depth", "A lake's depth in metres.", {"Tovra": 213, "Elmen": 89})
    return [
        Task("How many hammers and saws are in stock together?", [stock], 457),
        Task("How deep is the deeper one of Lake Tovra and Lake Elmen?", [depth], 213, is_typed=True),
        Task("Find the city in which Ingrid lives, and then its temperature.", [home, warmth], 17),
    ]


def messages_of(task: Task) -> list[Any]:
    return [{"role": "user", "content": task.question}]


async def with_openai(task: Task) -> object:
    client = openai.AsyncOpenAI()
    arguments = pydantic.create_model("Arguments", name=str)
    functions = {function.__name__: function for function in task.tools()}
    tools = [
        openai.pydantic_function_tool(arguments, name=lookup.name, description=lookup.description)
        for lookup in task.lookups
    ]
    messages = messages_of(task)
    typed: dict[str, Any] = {"response_format": Finding} if task.is_typed else {}
    for _ in range(MOST_TURNS):
        async with client.chat.completions.stream(
            model=MODEL, messages=messages, tools=tools, **typed
        ) as stream:
            message = (await stream.get_final_completion()).choices[0].message
        if not message.tool_calls:
            return message.parsed or message.content
        messages.append(message)
        for call in message.tool_calls:
            result = await functions[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


async def with_anthropic(task: Task) -> object:
    typed: dict[str, Any] = {"output_format": Finding} if task.is_typed else {}
    runner = anthropic.AsyncAnthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=MOST_TOKENS,
        messages=messages_of(task),
        tools=[anthropic.beta_async_tool(function) for function in task.tools()],
        max_iterations=MOST_TURNS,
        stream=True,
        **typed,
    )
    message = await runner.until_done()
    return message.parsed_output or "".join(block.text for block in message.content if block.type == "text")


async def with_langchain(task: Task) -> object:
    output_type = Finding if task.is_typed else None
    agent = langchain.agents.create_agent(f"openai:{MODEL}", task.tools(), response_format=output_type)
    # The mode "messages" makes the model's requests stream.
    events = agent.astream(
        {"messages": messages_of(task)},
        {"recursion_limit": 2 * MOST_TURNS},
        stream_mode=["messages", "values"],
    )
    states = [event async for mode, event in events if mode == "values"]
    return states[-1].get("structured_response") or states[-1]["messages"][-1].text


async def with_pydantic_ai(task: Task) -> object:
    output_type = Finding if task.is_typed else str
    agent = pydantic_ai.Agent(f"openai:{MODEL}", tools=task.tools(), output_type=output_type)
    limits = pydantic_ai.UsageLimits(request_limit=MOST_TURNS)
    async with agent.run_stream_events(task.question, usage_limits=limits) as stream:
        events = [event async for event in stream]
    return events[-1].result.output


async def with_agents_sdk(task: Task) -> object:
    tools = [agents.function_tool(function) for function in task.tools()]
    agent = agents.Agent(
        "Assistant", model=MODEL, tools=tools, output_type=Finding if task.is_typed else None
    )
    run = agents.Runner.run_streamed(agent, task.question, max_turns=MOST_TURNS)
    async for _ in run.stream_events():
        pass
    return run.final_output


CLIENTS = {
    "Agents SDK": with_agents_sdk,
    "pydantic-ai": with_pydantic_ai,
    "LangChain": with_langchain,
    "anthropic": with_anthropic,
    "openai": with_openai,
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
    parser.add_argument("url", help="as the server prints it, with /v1")
    parser.add_argument("--tasks", type=int, help="only this many for each client")
    arguments = parser.parse_args()
    os.environ.update(
        OPENAI_BASE_URL=arguments.url,
        OPENAI_API_KEY="none",
        ANTHROPIC_BASE_URL=arguments.url.removesuffix("/v1"),
        ANTHROPIC_API_KEY="none",
        # Tracing would send the conversations to other hosts.
        OPENAI_AGENTS_DISABLE_TRACING="true",
        LANGSMITH_TRACING="false",
        LANGCHAIN_TRACING_V2="false",
        OTEL_SDK_DISABLED="true",
    )
    chosen = [(name, task) for name in CLIENTS for task in tasks()[: arguments.tasks]]
    await asyncio.gather(*(report(name, task, CLIENTS[name](task)) for name, task in chosen))


if __name__ == "__main__":
    asyncio.run(main())
