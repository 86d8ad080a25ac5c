"""Translates the fields of a request's body into the engine's settings."""

from typing import Any

from catlass_ep._base.errors import InputError, refuse_unknown
from catlass_ep._base.files import Fields

MOST_CHOICES, MOST_STOPS, LONGEST_STOP = 128, 16, 256
_SAME = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "grammar"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_SHARED = (
    *_SAME,
    "max_tokens",
    "max_completion_tokens",
    "logit_bias",
    "response_format",
    "n",
    "stream",
    "stream_options",
)
# These change no answer.
_IGNORED = ("model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")


class Body(Fields):
    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__("the request", content)
        self.given = {key: value for key, value in content.items() if value is not None}

    def allow(self, *names: str) -> None:
        refuse_unknown("the request", self.given, [*names, *_IGNORED])

    def settings(self, *others: str) -> dict[str, Any]:
        """``others`` are the fields that the caller reads itself."""
        self.allow(*_SHARED, *others)
        own = {key: self.given[key] for key in _SAME if key in self.given}
        for key in self.given.keys() & {"max_tokens", "max_completion_tokens"}:
            own["max_new_tokens"] = self.count(key, lowest=0)
        if "seed" in own:
            own["seed"] = self.get("seed", int) % 2**64
        if bias := self.get("logit_bias", dict, {}):
            own["logit_bias"] = {
                int(key) if key.isdecimal() and len(key) < 10 else key: x for key, x in bias.items()
            }
        stops = own.get("stop", [])
        stops = stops if isinstance(stops, list) else [stops]
        if len(stops) > MOST_STOPS or any(len(str(stop)) > LONGEST_STOP for stop in stops):
            raise InputError(f"stop may have {MOST_STOPS} texts, each of up to {LONGEST_STOP} characters")
        return own | self._format()

    def _format(self) -> dict[str, Any]:
        wanted = self.section("response_format")
        kind = wanted.get("type", str, "text")
        if kind == "json_schema":
            return {"json_schema": wanted.section(kind).get("schema", dict)}
        if kind not in ("text", "json_object"):
            raise InputError(
                f"response_format has the type {kind!r:.40}; choose text, json_object or json_schema"
            )
        return {} if kind == "text" else {"json_schema": {"type": "object"}}

    def samples(self, settings: dict[str, Any], prompts: int = 1) -> list[dict[str, Any]]:
        """The settings for each of a prompt's ``n`` answers, which differ in their seeds."""
        if (count := self.count("n", 1)) * prompts > MOST_CHOICES:
            raise InputError(
                f"the request asks for {count * prompts} answers, but the limit is {MOST_CHOICES}"
            )
        return [
            settings | ({"seed": settings["seed"] + i} if "seed" in settings else {}) for i in range(count)
        ]

    def one_or_more(self, key: str) -> list[Any]:
        """A text or a list of token ids counts as one."""
        value = self.get(key, object)
        return value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]
