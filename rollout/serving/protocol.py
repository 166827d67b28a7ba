"""OpenAI's requests, as far as they can be served exactly. Anything else in them is refused."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, ValidationError, model_validator
from pydantic_core import from_json

from rollout.agents.chat import call_message, read_arguments
from rollout.types import Sampling

MAX_CHOICES = 128

Parsed = TypeVar("Parsed", bound=BaseModel)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        """Null asks for the default. Clients also send back every field of a message, most of them null."""
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if not cls._is_idle(name, value)}

    @classmethod
    def _is_idle(cls, name: str, value: Any) -> bool:
        # An empty schema allows any document, and empty search options ask for a search.
        if isinstance(value, dict) and name not in (*cls.model_fields, "schema", "web_search_options"):
            return all(item is None for item in value.values())
        return value is None or value in cls.neutral.get(name, ())


class _TextPart(_Model):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type", "text") != "text":
            raise ValueError(f"only text is served, not {data['type']!r:.40}")
        return data


class _Called(_Model):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the official client's helpers add this, and `parsed` and `index` below


class _ToolCall(_Model):
    id: str
    type: Literal["function"] = "function"
    function: _Called
    index: int = 0


class ChatMessage(_Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] = ""
    name: str | None = None
    tool_calls: list[_ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    parsed: Any = None
    neutral = {"annotations": ([],), "refusal": ("",), "images": ([],), "thinking_blocks": ([],)}

    def for_template(self) -> dict[str, Any]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        calls = [(c.id, c.function.name, read_arguments(c.function.arguments)) for c in self.tool_calls]
        more = {name: value for name in ("name", "tool_call_id", "reasoning_content") if (value := getattr(self, name))}
        return call_message(text, calls) | {"role": "system" if self.role == "developer" else self.role} | more


class _Tool(_Model):
    type: Literal["function"]
    function: dict[str, Any]


class _NamedSchema(_Model):
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is
    document: dict[str, Any] = Field(alias="schema")


class _PlainFormat(_Model):
    type: Literal["text", "json_object"]


class _SchemaFormat(_Model):
    type: Literal["json_schema"]
    json_schema: _NamedSchema


class _StreamOptions(_Model):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class ChatRequest(_Model):
    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: FiniteFloat = Field(1.0, ge=0)
    top_p: FiniteFloat | None = None
    top_k: int | None = Field(None, ge=1, lt=2**31)
    seed: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    logprobs: bool = False
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "required", "none"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: Annotated[_PlainFormat | _SchemaFormat, Field(discriminator="type")] = _PlainFormat(type="text")
    metadata: dict[str, str] = {}
    user: str | None = None
    store: Literal[True] = True
    prompt_cache_key: str = ""  # these three change nothing that is sampled
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    neutral = {
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "min_p"), (0,)),
        "repetition_penalty": (1,),
        "top_k": (-1, 0),
        "stop": ("", []),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
    }

    @model_validator(mode="after")
    def _agrees(self) -> ChatRequest:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        if not self.tools and self.tool_choice not in ("auto", "none"):
            raise ValueError("tool_choice asks for a call, but there are no tools")
        return self

    @property
    def columns(self) -> dict[str, str]:
        return self.metadata | ({} if self.user is None else {"user": self.user})

    def sampling(self) -> Sampling:
        asked = Sampling(self.temperature or 1.0, self.top_k, self.top_p)
        return asked if self.temperature else Sampling(top_k=1)


class RewardRequest(_Model):
    reward: FiniteFloat


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))  # of a union, the branch that got far
        param = _path(body, problem["loc"], problem["type"] == "missing")
        if problem["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported", "unsupported_parameter", param) from None
        raise ApiError(400, f"{param or 'the request'}: {problem['msg']}", "invalid_value", param) from None


def _path(body: bytes, steps: tuple[int | str, ...], is_missing: bool) -> str | None:
    """Pydantic's path as it is in the request, without the names that it gives to the branches of unions."""
    if steps[:1] == ("response_format",):  # its branch has the name of one of its fields
        steps = steps[:1] + steps[2:]
    value: Any = from_json(body) if steps else None
    path = []
    for step in steps[: len(steps) - is_missing]:
        with suppress(LookupError, TypeError):
            value = value[step]
            path.append(step)
    return ".".join(map(str, [*path, *steps[len(steps) - is_missing :]])) or None
