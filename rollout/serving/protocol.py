"""OpenAI's requests, as far as they can be served exactly. Anything else in them is refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, ValidationError, model_validator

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

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        """Null asks for the default. Clients also send back every field of a message, most of them null."""
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class _TextPart(_Model):
    type: Literal["text"]
    text: str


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
    annotations: list[Any] = Field([], max_length=0)
    parsed: Any = None

    def for_template(self) -> dict[str, Any]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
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


# Parameters that are taken only where they ask for nothing.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "stop": [],
    "top_logprobs": 0,
    "modalities": ["text"],
}


class ChatRequest(_Model):
    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: FiniteFloat = Field(1.0, ge=0)
    top_p: FiniteFloat | None = None
    top_k: PositiveInt | None = None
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

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if name not in _NEUTRAL or value != _NEUTRAL[name]}

    @model_validator(mode="after")
    def _agrees(self) -> ChatRequest:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        if not self.tools and self.tool_choice not in ("auto", "none"):
            raise ValueError("tool_choice asks for a call, but there are no tools")
        return self

    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p) if self.temperature else Sampling(top_k=1)


class RewardRequest(_Model):
    reward: FiniteFloat


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))  # of a union, the branch that got far
        param = ".".join(str(part) for part in problem["loc"] if isinstance(part, int) or _is_field(part)) or None
        if problem["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported", "unsupported_parameter", param) from None
        raise ApiError(400, f"{param or 'the request'}: {problem['msg']}", "invalid_value", param) from None


def _is_field(part: str) -> bool:
    """Whether a step of pydantic's path is in the request, and is not the name of a union's branch."""
    return "[" not in part and part not in ("str", "_Tool")
