"""Ask a backend for the token counts that the stats need, and hide them from the client again."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from tokenweir.content import choices_of, is_blank
from tokenweir.event import Event
from tokenweir.exchange import Exchange

_RUNNING_USAGE = frozenset({"vllm", "vllm-legacy", "vllm-any", "sglang", "dynamo", "tokenweir"})
_check_json = msgspec.json.Decoder(msgspec.Raw).decode
_FINAL_USAGE = _RUNNING_USAGE | {"openai", "ollama"}


@dataclass(slots=True)
class ExtraUsage:
    """What was asked for on top of the client's request."""

    #: The fields that ask for it.
    fields: dict[str, Any]
    #: The member of a chunk that carries it.
    member: str
    hide_running: bool
    hide_final: bool
    #: Whether the server would have sent the member anyway, as null.
    leave_null: bool = False
    _finished: list[Any] = field(default_factory=list)

    def hide(self, event: Event) -> bool:
        """Take the extra counts out of an event, and say whether anything is left to send."""
        if event._continues is not None and (not self.hide_running or self._cut_out(event)):
            return True
        chunk = event._peek()
        choices = choices_of(chunk)
        finishes = [choice.get("index") for choice in choices if choice.get("finish_reason")]
        self._finished += finishes
        if self.member not in chunk:
            return True
        # Some servers put an empty choice in the chunk that has the final usage.
        is_past_end = all(choice.get("index") in self._finished for choice in choices)
        if is_past_end and is_blank({"choices": choices}):
            if not self.hide_final:
                return True
            del event.json[self.member]
            return any(chunk.get(name) for name in ("error", "prompt_filter_results", "nvext"))
        # llama.cpp puts timings on a choice's last chunk whether asked or not.
        stays = self.member == "timings" and finishes
        if self.hide_running and not stays:
            if not self.leave_null:
                del event.json[self.member]
            elif chunk[self.member] is not None:
                event.json[self.member] = None
        return True

    def _cut_out(self, event: Event) -> bool:
        """Without parsing, if the member is absent or comes last, as it does from every server."""
        data, name = event._bytes or b"", b'"%b":' % self.member.encode()
        before, found, value = data.rpartition(name)
        if not found:
            return b'"%b"' % self.member.encode() not in data
        try:
            # It parses only if nothing but the chunk's closing brace follows it.
            _check_json(value[:-1])
        except ValueError:
            return False
        if not (before.endswith(b",") and value.endswith(b"}")):
            return False
        event._bytes = before + name + b"null}" if self.leave_null else before[:-1] + b"}"
        return True


def extra_usage(exchange: Exchange, dialect: str | None) -> ExtraUsage | None:
    """What to add to a streamed chat or completions request, if anything."""
    body, running = exchange.body, exchange.running_usage
    if dialect == "llamacpp":
        # Its last chunk always has `timings`, and asking for usage would move them.
        if running and not body.get("timings_per_token"):
            return ExtraUsage({"timings_per_token": True}, "timings", True, False)
        return None
    options = body.get("stream_options") or {}
    if dialect not in _FINAL_USAGE or not isinstance(options, dict):
        return None
    has_final = bool(options.get("include_usage"))
    has_running = bool(options.get("continuous_usage_stats")) and (has_final or dialect == "sglang")
    wanted = {} if has_final else {"include_usage": True}
    if running and not has_running and dialect in _RUNNING_USAGE:
        wanted["continuous_usage_stats"] = True
    if not wanted:
        return None
    leave_null = exchange.endpoint == "completions" and dialect in _RUNNING_USAGE - {"tokenweir"}
    return ExtraUsage(
        {"stream_options": options | wanted}, "usage", not has_running, not has_final, leave_null
    )
