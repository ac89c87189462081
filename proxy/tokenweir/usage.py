"""Ask a backend for the token counts that the stats need, and hide them from the client again."""

from dataclasses import dataclass
from typing import Any

from tokenweir.event import Event

_RUNNING_USAGE = frozenset({"vllm", "vllm-legacy", "vllm-any", "sglang", "dynamo", "tokenweir"})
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

    def hide(self, event: Event) -> bool:
        """Take the extra counts out of an event, and say whether anything is left to send."""
        chunk = event._peek()
        if self.member not in chunk:
            return True
        choices = chunk.get("choices")
        if not choices:
            if not self.hide_final:
                return True
            del event.json[self.member]
            return any(chunk.get(name) for name in ("error", "prompt_filter_results", "nvext"))
        # llama.cpp puts timings on a choice's last chunk whether asked or not.
        stays = self.member == "timings" and choices[0].get("finish_reason")
        if self.hide_running and not stays:
            del event.json[self.member]
        return True


def extra_usage(body: dict[str, Any], dialect: str | None, running: bool) -> ExtraUsage | None:
    """What to add to a streamed chat or completions request, if anything."""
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
    return ExtraUsage({"stream_options": options | wanted}, "usage", not has_running, not has_final)
