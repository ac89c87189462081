"""A Responses request as a chat request."""

from typing import Any, NamedTuple

from tokenweir.apis.translate.base import ChatServer, Json
from tokenweir.apis.translate.chat_request import extension_fields
from tokenweir.apis.translate.responses.fields import (
    FieldError,
    Unsupported,
    optional,
    read_each,
    read_object,
    required,
    word,
)
from tokenweir.apis.translate.responses.history import SEND_HISTORY, History
from tokenweir.apis.translate.responses.own_items import input_items
from tokenweir.apis.translate.responses.tools import Tools

_TYPES: dict[str, type] = {
    **dict.fromkeys(("model", "instructions", "prompt_cache_key", "truncation"), str),
    **dict.fromkeys(("stream", "store", "parallel_tool_calls", "background"), bool),
    **dict.fromkeys(("max_output_tokens", "top_logprobs"), int),
    **dict.fromkeys(("reasoning", "text", "metadata"), dict),
    **dict.fromkeys(("include", "tools"), list),
}
# After the first four come chat's fields that self-hosted servers take on Responses too.
_SAME_IN_CHAT = (
    *("model", "temperature", "top_p", "prompt_cache_key"),
    *("seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias", "priority"),
    *("structured_outputs", "json_schema", "regex", "ebnf", "grammar", "response_format"),
    *("reasoning_effort", "max_tokens", "max_completion_tokens"),
)
# Other servers refuse these, or have no use for them.
_FOR_OPENAI = ("user", "safety_identifier", "service_tier", "prompt_cache_retention")
# These continue a last assistant message, where Responses begins a new one. Codex ends on one when
# it asks again after a broken stream, and a model that finds it complete would say nothing.
_PREFILLING = ("llamacpp", "ollama")
_UNSUPPORTED = {
    "background": "",
    "conversation": "Use `previous_response_id`, or send the whole history in `input`.",
    "prompt": "Send the text of the stored prompt as `instructions`.",
    "moderation": "",
    "previous_response_id": f"That response is not stored here. {SEND_HISTORY}",
}
_ASK_FOR_SUMMARY = (
    "The conversation so far is about to be replaced by your summary of it. Write that summary "
    "now, and call no tool. Include what the user wants, what has been done and learnt, the names "
    "of the files and other things that matter, and what remains to do."
)


class Translation(NamedTuple):
    chat_request: Json
    tools: Tools
    call_ids: set[str]
    is_compaction: bool


def translate(body: Json, server: ChatServer, is_lenient: bool, is_compaction: bool) -> Translation:
    _check(body, is_lenient)
    tools = Tools()
    read_each(body.get("tools") or [], "tools", tools.add)
    history = History(server, tools, is_lenient)
    history.chat.system(body.get("instructions") or "")
    read_each(input_items(body), "input", history.add, is_lenient)
    if is_compaction := is_compaction or history.asks_for_compaction:
        history.chat.user([_ASK_FOR_SUMMARY])
    if not (messages := history.chat.finish()) and not is_lenient:
        raise FieldError("input", "must hold at least one message.")
    if not is_lenient and server.dialect in _PREFILLING and messages[-1]["role"] == "assistant":
        messages.append({"role": "user", "content": "Continue."})
    chat = {name: body[name] for name in _SAME_IN_CHAT if body.get(name) is not None}
    chat["messages"] = messages
    chat |= tools.chat_fields(body, server, is_lenient)
    updated = {name: (body.get(name) or {}) | new for name, new in history.settings.items()}
    chat |= _settings(body | updated if updated else body, server)
    chat |= extension_fields(body)
    if is_compaction:
        # The tools stay, since they are part of the prefix that the server has cached.
        chat |= {"tool_choice": "none"} if "tools" in chat else {}
        chat.pop("response_format", None)
    return Translation(chat, tools, history.call_ids, is_compaction)


def is_included(body: Json, what: str) -> bool:
    return type(include := body.get("include")) is list and what in include


def wants_logprobs(body: Json) -> bool:
    return bool(body.get("top_logprobs")) or is_included(body, "message.output_text.logprobs")


def _check(body: Json, is_lenient: bool) -> None:
    for name, value in body.items():
        if value is not None and name in _TYPES:
            required(body, name, _TYPES[name])
        if value and name in _UNSUPPORTED and not is_lenient:
            raise Unsupported(name, _UNSUPPORTED[name])
    if body.get("input") is not None and type(body["input"]) not in (str, list):
        raise FieldError("input", "must be a string or an array.")
    for name in ("temperature", "top_p"):
        if type(value := body.get(name)) is bool or not isinstance(value, int | float | None):
            raise FieldError(name, "must be a number.")
    for name, least in (("max_output_tokens", 1), ("top_logprobs", 0)):
        if body.get(name) is not None and body[name] < least:
            raise FieldError(name, f"must be at least {least}.")
    if body.get("truncation") not in (None, "auto", "disabled"):
        raise FieldError("truncation", "must be auto or disabled.")


def _settings(body: Json, server: ChatServer) -> Json:
    chat: Json = {}
    is_openai = server.dialect == "openai"
    if limit := body.get("max_output_tokens"):
        chat["max_completion_tokens" if is_openai else "max_tokens"] = limit
    if effort := read_object(body, "reasoning", lambda it: optional(it, "effort", str)):
        chat["reasoning_effort"] = effort
    if format := read_object(body, "text", lambda it: read_object(it, "format", _response_format)):
        chat["response_format"] = format
    verbosity = read_object(body, "text", lambda it: optional(it, "verbosity", str))
    if is_openai:
        chat |= {name: body[name] for name in _FOR_OPENAI if body.get(name) is not None}
        # A hint that only OpenAI's models know. Codex sends it unasked, so it is not refused.
        chat |= {"verbosity": verbosity} if verbosity else {}
    if wants_logprobs(body):
        chat |= {"logprobs": True, "top_logprobs": body.get("top_logprobs") or 0}
    if body.get("stream"):
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
    return chat


def _response_format(format: Json) -> Json | None:
    kind = word(format, "type")
    if kind == "json_schema":
        given: dict[str, Any] = {
            "name": optional(format, "name", str) or "response",
            "description": optional(format, "description", str),
            "schema": required(format, "schema", dict),
            "strict": optional(format, "strict", bool),
        }
        return {"type": kind, "json_schema": {k: v for k, v in given.items() if v is not None}}
    if kind not in ("text", "json_object"):
        raise FieldError("type", "must be text, json_object or json_schema.")
    return None if kind == "text" else {"type": kind}
