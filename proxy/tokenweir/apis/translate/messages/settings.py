"""The request's other fields: limits, sampling, thinking and the form of the answer."""

import hashlib
import math

from tokenweir.apis.messages import THREAD_NOT_FOUND
from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.messages.reading import (
    Mistake,
    one_of,
    optional,
    required,
    unsupported,
)

VLLM = ("vllm", "vllm-any", "vllm-legacy")
_SWITCH_IN_TEMPLATE = (*VLLM, "sglang", "llamacpp", "dynamo", "tokenweir")
_SWITCH_IN_EFFORT = ("tokenweir", "ollama")
# `high` is the most that every server and template takes.
_EFFORTS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
_THINKING = ("enabled", "adaptive", "between_tools", "disabled")
_NUMBERS = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed")
_LONGEST_USER = 64
_UNSUPPORTED = {
    "container": "containers and skills",
    "mcp_servers": "calls to MCP servers",
    "compaction": "compaction by the server",
}
# Other APIs' fields, which a client would wrongly trust to shape the answer.
_FOREIGN = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "json_schema": "output_config.format",
    "structured_outputs": "output_config.format or the guided_* fields",
    "grammar": "guided_grammar",
    "ebnf": "guided_grammar",
    "regex": "guided_regex",
}


def refuse_unsupported(body: Json) -> Json:
    for name, what in _UNSUPPORTED.items():
        if body.get(name):
            raise unsupported(name, what)
    if (optional(body, "resumption", dict) or {}).get("token"):
        raise unsupported("resumption.token", "resuming a reply")
    # The request that creates a thread holds the whole history, so it can be answered.
    if (thread := optional(body, "thread", dict)) and thread.get("type") != "create":
        problem = "no threads are stored for this model; send the whole history."
        raise Mistake("thread", problem, THREAD_NOT_FOUND)
    for name, instead in _FOREIGN.items():
        if body.get(name):
            raise Mistake(name, f"is not a field of the Messages API; use {instead}.")
    return {}


def model(body: Json) -> Json:
    """Many servers need no model, and a route may supply it."""
    name = optional(body, "model", str)
    return {} if name is None else {"model": name}


def stream(body: Json) -> Json:
    if optional(body, "stream", bool):
        return {"stream": True, "stream_options": {"include_usage": True}}
    return {}


def limit(body: Json, dialect: str | None) -> Json:
    """A request to count tokens has no limit. A limit of 0 only fills the server's cache."""
    if (tokens := optional(body, "max_tokens", int)) is None:
        return {}
    if tokens < (least := 1 if body.get("stream") else 0):
        raise Mistake("max_tokens", f"must be at least {least}.")
    return {"max_completion_tokens" if dialect == "openai" else "max_tokens": max(tokens, 1)}


def sampling(body: Json) -> Json:
    fields = {name: body[name] for name in _NUMBERS if body.get(name) is not None}
    for name, value in fields.items():
        if type(value) is not int and not (isinstance(value, float) and math.isfinite(value)):
            raise Mistake(name, "must be a number.")
    return fields


def stops(body: Json) -> Json:
    sequences = optional(body, "stop_sequences", list)
    for index, sequence in enumerate(sequences or ()):
        if not isinstance(sequence, str) or not sequence:
            raise Mistake(f"stop_sequences.{index}", "must be a string that is not empty.")
    return {"stop": sequences} if sequences else {}


def user(body: Json) -> Json:
    id = optional(optional(body, "metadata", dict) or {}, "user_id", str, "metadata")
    if id and len(id) > _LONGEST_USER:  # Claude Code's is longer than hosted APIs allow.
        id = hashlib.sha256(id.encode(errors="replace")).hexdigest()
    return {"user": id} if id and not id.isspace() else {}


def answer_format(body: Json) -> Json:
    config = optional(body, "output_config", dict) or {}
    path, form = "output_config.format", optional(config, "format", dict, "output_config")
    if form is None:
        path, form = "output_format", optional(body, "output_format", dict)
    if form is None:
        return {}
    one_of(form, "type", ("json_schema",), path)
    schema = {"name": "answer", "schema": required(form, "schema", dict, path), "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def read_effort(holder: Json) -> str | None:
    """Of a request or of a system message, as chat's `reasoning_effort`."""
    config = optional(holder, "output_config", dict)
    if not config or config.get("effort") is None:
        return None
    return _EFFORTS[one_of(config, "effort", tuple(_EFFORTS), "output_config")]


def reasoning(body: Json, dialect: str | None, effort: str | None, is_prefilled: bool) -> Json:
    """Without `thinking`, the model's default applies. `effort` overrides the request's own."""
    effort = effort or read_effort(body)
    fields: Json = {}
    # A server that expects thinking would take the rest of a prefilled answer for it.
    thinks = False if is_prefilled else None
    if (thinking := optional(body, "thinking", dict)) is not None:
        thinks = one_of(thinking, "type", _THINKING, "thinking") != "disabled" and not is_prefilled
        if thinks and (budget := optional(thinking, "budget_tokens", int, "thinking")) is not None:
            if budget < 1:
                raise Mistake("thinking.budget_tokens", "must be at least 1.")
            effort = effort or ("low" if budget < 4096 else "medium" if budget < 16384 else "high")
            if dialect == "llamacpp":
                fields["thinking_budget_tokens"] = budget
    if thinks is False and dialect in _SWITCH_IN_EFFORT:
        return {"reasoning_effort": "none"}
    if thinks is not None and dialect in _SWITCH_IN_TEMPLATE:
        given = optional(body, "chat_template_kwargs", dict) or {}
        fields["chat_template_kwargs"] = {"enable_thinking": thinks} | given
    # Any effort turns thinking on, and Ollama refuses it for a model that cannot think.
    if effort and thinks is not False and dialect != "ollama":
        fields["reasoning_effort"] = effort
    return fields
