"""Ask a backend for the token counts that the stats need, and hide them from the client again."""

import asyncio
import contextlib
import re
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from tokenweir.apis.base import Api
from tokenweir.apis.content import choices_of, is_blank
from tokenweir.net import hosts
from tokenweir.net.event import Event
from tokenweir.util.errors import StreamCut

Json = dict[str, Any]
_VLLM = frozenset({"vllm", "vllm-legacy", "vllm-any"})
_RUNNING_USAGE = _VLLM | {"sglang", "dynamo", "tokenweir"}
_FINAL_USAGE = _RUNNING_USAGE | {"openai", "ollama"}
#: The others add `usage: null` to their chunks only once they are asked for usage.
_OWN_NULLS = _VLLM | {"sglang", "dynamo", "ollama"}
# On the chunk with the final usage, these tell the client nothing that it would have had.
_COMES_WITH_USAGE = frozenset(
    {"id", "object", "created", "model", "choices", "usage", "obfuscation"}
    | {"metrics", "timings", "latency_checkpoint"}
)
# Servers send these in chunks without choices, so the clients that get them expect that.
_NEED_NO_CHOICE = ("error", "prompt_filter_results", "nvext", "sglext")
_FINISH = re.compile(rb'"finish_reason": ?"')
_FINGERPRINT = re.compile(rb'"system_fingerprint": ?("(?:[^"\\]|\\.)*")')
_MISTRAL = re.compile("mi[sx]tral|(mini|code|magi|dev)stral")
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')
# vLLM writes its usage chunk straight after the last finish reason, with no model step between.
_WAIT_FOR_USAGE = 0.005
_QUOTED = {"usage": b'"usage"', "timings": b'"timings"'}
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class _Source(Protocol):
    async def read(self) -> bytes: ...


@dataclass(slots=True)
class ExtraUsage:
    """What was asked for on top of the client's request."""

    #: The fields that ask for it.
    fields: Json
    #: The member of a chunk that carries it.
    member: str
    hide_running: bool
    hide_final: bool
    #: Whether a null in the member's place would have been sent anyway.
    keeps_nulls: bool = False
    #: A chunk that holds these bytes would have had a null where it has running counts.
    null_beside: bytes | None = None
    #: Whether asking moved `system_fingerprint` from the chunks with a finish reason.
    moves_fingerprint: bool = False
    #: Whether running counts, which were not asked for, show that the server always sends usage.
    may_be_forced: bool = False
    _fingerprint: str | None = None
    _finished: list[Any] = field(default_factory=list)
    #: The members that the client has had, from the chunks that were parsed.
    _sent: Json = field(default_factory=dict)
    _is_chat: bool = True

    def must_look_ahead(self, data: bytes) -> bool:
        return self.moves_fingerprint and _FINISH.search(data) is not None

    async def look_ahead(self, data: bytes, answer: _Source) -> bytes:
        """`data` and what follows at once, so that `hide` can put the fingerprint back."""
        if not _NO_CHOICES.search(data):
            # The next read raises a cut again, once the client has had `data`.
            with contextlib.suppress(TimeoutError, StreamCut):
                async with asyncio.timeout(_WAIT_FOR_USAGE):
                    data += await answer.read()
        if found := _FINGERPRINT.search(data):
            with contextlib.suppress(ValueError):
                self._fingerprint = msgspec.json.decode(found[1])
        return data

    def hide(self, event: Event) -> bool:
        """Take the extra counts out of an event, and say whether anything is left to send."""
        chunk = event._peek()
        choices = choices_of(chunk)
        finishes = [choice.get("index") for choice in choices if choice.get("finish_reason")]
        self._finished += finishes
        if finishes and self._fingerprint and not chunk.get("system_fingerprint"):
            event.json["system_fingerprint"] = self._fingerprint
        # Some servers put an empty choice in the chunk that has the final usage.
        is_past_end = all(choice.get("index") in self._finished for choice in choices)
        has_counts = chunk.get(self.member) is not None
        if has_counts and is_past_end and is_blank({"choices": choices}):
            return not self.hide_final or self._keep_rest(event)
        if has_counts and self.may_be_forced and not self._sent and not finishes:
            self.hide_running = self.hide_final = self.moves_fingerprint = False
            self._fingerprint = None
        # llama.cpp puts timings on a choice's last chunk whether asked or not.
        stays = self.member == "timings" and finishes
        if self.hide_running and self.member in chunk and not stays:
            if has_counts and self._leaves_null(event._bytes or b""):
                event.json[self.member] = None
            elif has_counts or not self.keeps_nulls:
                del event.json[self.member]
        if choices:
            self._is_chat = "text" not in choices[0]
        self._sent.update(chunk)
        return True

    def _keep_rest(self, event: Event) -> bool:
        """Leave of the final usage's event what the client has not had in another."""
        chunk = event.json
        del chunk[self.member]
        if any(chunk.get(name) for name in _NEED_NO_CHOICE):
            return True
        news = [
            name
            for name, value in chunk.items()
            if name not in _COMES_WITH_USAGE and value not in (None, self._sent.get(name))
        ]
        if not news and event.event is None:
            event.data = None
            return bool(event.comments or event.id or event._other_lines)
        # A client that did not ask for usage may well read `choices[0]` of every chunk.
        nothing: Json = {"delta": {}} if self._is_chat else {"text": ""}
        index = self._finished[-1] if self._finished else 0
        chunk["choices"] = [{"index": index, **nothing, "finish_reason": None, "stop_reason": None}]
        return True

    def _leaves_null(self, data: bytes) -> bool:
        return self.null_beside is not None and self.null_beside in data

    def hide_in_token(self, data: bytes) -> bytes | None:
        """Without parsing, if the member is absent or comes last. None leaves it to `hide`."""
        if not self.hide_running:
            return data
        before, name, value = data.rpartition(_QUOTED[self.member])
        if not name:
            return data
        try:
            # It parses only if nothing but the chunk's closing brace follows it.
            _check_json(value[1:-1])
        except ValueError:
            return None
        if not (before.endswith(b",") and value.startswith(b":") and value.endswith(b"}")):
            return None
        if self._leaves_null(before) or (self.keeps_nulls and value[1:].lstrip() == b"null}"):
            return before + name + b":null}"
        return before[:-1] + b"}"


def ask_for_usage(
    api: Api, body: Json, dialect: str | None, url: str | None, running: bool
) -> ExtraUsage | None:
    """What to add to a streamed chat or completions request, if anything."""
    if dialect == "llamacpp":
        # Its last chunk always has `timings`, and asking for usage would move them.
        if running and not body.get("timings_per_token"):
            return ExtraUsage({"timings_per_token": True}, "timings", True, False)
        return None
    options = body.get("stream_options") or {}
    if not isinstance(options, dict) or not _may_ask(body, api.path, dialect, url):
        return None
    has_final = bool(options.get("include_usage"))
    has_running = bool(options.get("continuous_usage_stats")) and (has_final or dialect == "sglang")
    wanted = {} if has_final else {"include_usage": True}
    if running and not has_running and dialect in _RUNNING_USAGE:
        wanted["continuous_usage_stats"] = True
    if not wanted:
        return None
    sent = options | wanted
    return ExtraUsage(
        {"stream_options": sent},
        "usage",
        hide_running=not has_running,
        hide_final=not has_final,
        keeps_nulls=dialect in _OWN_NULLS,
        null_beside=api.signs_of_nulls.get(dialect),
        moves_fingerprint=dialect in ("vllm", "vllm-any") and not has_final,
        may_be_forced=dialect in _VLLM and not sent.get("continuous_usage_stats"),
    )


def _may_ask(body: Json, path: str, dialect: str | None, url: str | None) -> bool:
    if dialect not in _FINAL_USAGE:
        return url is not None and hosts.reports_usage_when_asked(url)
    if dialect != "openai":
        return True
    # Azure refuses stream_options beside `data_sources`, for Mistral's models, and in old API
    # versions. A client that names a deployment in its path has chosen the version itself.
    model = f"{body.get('model')} {url}".lower()
    is_mistrals = url is not None and hosts.is_azure(url) and bool(_MISTRAL.search(model))
    return not ("data_sources" in body or "/deployments/" in path or is_mistrals)
