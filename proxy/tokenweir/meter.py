"""Measure a reply as it passes: its tokens, its timing, and whether it came to a proper end."""

import re
from typing import Any

import msgspec

from tokenweir import jsonio
from tokenweir.content import carries_output, choice_has_output, choices_of, reports_error
from tokenweir.endpoints import GENERATING
from tokenweir.event import Event
from tokenweir.exchange import Exchange
from tokenweir.metrics import TOKEN_GAPS
from tokenweir.reply import Reply
from tokenweir.series import Buckets

Json = dict[str, Any]
_LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop")
_BYTES_PER_TOKEN = 4


class _OnlyUsage(msgspec.Struct):
    usage: Json | None = None


_only_usage = msgspec.json.Decoder(_OnlyUsage).decode
_USAGE = rb'("usage": ?\{[^{}]{0,300}\})'
_USAGE_FIRST = re.compile(rb"\{[^{\[]{0,300},\s?" + _USAGE)
_USAGE_LAST = re.compile(rb",\s?" + _USAGE + rb"[^{}\]]*\}\s*$")


class _Delta(msgspec.Struct, gc=False, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    delta: _Delta = _Delta()
    text: str | None = None
    finish_reason: Any = None


class _UsualChunk(msgspec.Struct, gc=False):
    """All that there is to know of most chunks, in half the time of a full parse."""

    choices: tuple[_Choice]
    usage: Json | None = None
    timings: Json | None = None
    error: Any = None


_glance = msgspec.json.Decoder(_UsualChunk).decode


class Meter:
    def __init__(self, exchange: Exchange) -> None:
        self._stats = exchange.stats
        self._endpoint = exchange.endpoint
        self._exchange = exchange
        self.saw_error = False
        self.gaps: Buckets | None = None
        self._saw_ending = self._saw_other_event = False
        self._is_finished: dict[Any, bool] = {}
        self._last_choice: Any = 0
        #: The choices that have had output.
        self._flowing: set[int] = set()
        self._tokens_by_choice: dict[Any, int] = {}
        self._last_output_at = 0.0
        self._timed_tokens = 0
        self._first_chunk_tokens = 0

    def is_complete(self, end_was_marked: bool) -> bool:
        """Whether a stream that has ended without `[DONE]` is a finished one.

        Where only the closing of the connection marked the end, every choice must have been seen.
        """
        if self.saw_error or self._endpoint not in GENERATING:
            return True
        if not self._is_finished:
            return self._saw_ending
        expected = 1 if end_was_marked else _choices_asked_for(self._exchange.body)
        return all(self._is_finished.values()) and len(self._is_finished) >= expected

    @property
    def blank(self) -> bool:
        ended = self._saw_ending or any(self._is_finished.values())
        return (
            ended
            and self._endpoint in GENERATING
            and not (self._stats.has_output or self.saw_error)
        )

    @property
    def has_said_nothing(self) -> bool:
        """Whether another backend's stream could follow what has come, as if it were the first."""
        ended = self._saw_other_event or any(self._is_finished.values())
        return self._endpoint in GENERATING and not (ended or self._stats.has_output)

    def see_done(self) -> None:
        self._saw_ending = True

    def see_reply(self, reply: Reply) -> None:
        if reply.status >= 300 or self._endpoint in ("models", "other"):
            return
        if self._endpoint not in GENERATING:
            # An embeddings reply holds millions of numbers, and its usage is at one end.
            data = reply._bytes or b""
            found = _USAGE_FIRST.match(data) or _USAGE_LAST.search(data[-400:])
            try:
                usage = _only_usage(b"{%b}" % found[1] if found else data).usage
            except msgspec.DecodeError:
                return
            self._take_input(usage or {})
            return
        json = reply._peek()
        if not json or not isinstance(json, dict):
            return
        self._saw_ending = True
        self.saw_error = reports_error(json)
        self._stats.has_output = carries_output(json)
        tokens = self._read_counts(json)
        if tokens is None and self._stats.has_output:
            said = [choice.get("message") or choice.get("text") for choice in choices_of(json)]
            tokens = _text_size(said or json.get("content") or json.get("output"))
            self._stats.estimated = True
        self._stats.output_tokens = tokens or 0

    def see_token(self, event: Event, now: float) -> bool:
        """Count it if it just goes on with a choice's text. Any other is for `see_event`."""
        if not (event._is_one_line and self._flowing):
            return False
        try:
            chunk = _glance(event._bytes)  # type: ignore[arg-type]
        except ValueError:
            return False
        (choice,) = chunk.choices
        delta = choice.delta
        if (
            not (delta.content or delta.reasoning_content or delta.reasoning or choice.text)
            or choice.finish_reason
            or chunk.error
            or choice.index not in self._flowing
        ):
            return False
        self._last_choice = event._continues = choice.index
        stats = self._stats
        stats.estimated = True
        stats.output_tokens = total = stats.output_tokens + 1
        if chunk.usage or chunk.timings:
            counts = {"timings": chunk.timings} if chunk.timings else {}
            self._take_running_counts({"choices": [], "usage": chunk.usage, **counts}, True)
        elif now is self._last_output_at and (gaps := self.gaps):
            # It came in the same read as the last, so its gap is zero.
            gaps.counts[0] += 1
            self._timed_tokens = total
            stats.itl = gaps.total / (total - self._first_chunk_tokens or 1)
            return True
        self._time_output(now)
        return True

    def see_event(self, event: Event, now: float) -> None:
        chunk = event._peek()
        choices = chunk.get("choices")
        output = False
        if choices and type(choices) is list:
            for choice in choices:
                if type(choice) is dict:
                    self._last_choice = index = _count(choice.get("index")) or 0
                    if choice.get("finish_reason"):
                        self._is_finished[index] = True
                    else:
                        self._is_finished.setdefault(index, False)
                    if choice_has_output(choice):
                        output = True
                        self._flowing.add(index)
        else:
            output = carries_output(chunk)
            self._saw_other_event |= event._bytes is not None
            if "stop" in chunk and "index" in chunk:
                self._is_finished[_count(chunk["index"]) or 0] = chunk["stop"] is True
            elif chunk.get("stop") is True or chunk.get("type") in _LAST_EVENTS:
                self._saw_ending = True
        stats = self._stats
        if output:
            stats.has_output = stats.estimated = True
            stats.output_tokens += 1
        elif event.is_error:
            self.saw_error = True
        if "usage" in chunk or "timings" in chunk or not choices:
            self._take_running_counts(chunk, of_one_choice=bool(choices))
        if output:
            self._time_output(now)

    def _time_output(self, now: float) -> None:
        stats, gaps = self._stats, self.gaps
        total = stats.output_tokens
        if gaps is None:
            stats.ttft = now - stats._started
            self._first_chunk_tokens = total
            self.gaps = Buckets(TOKEN_GAPS)
        elif total > self._timed_tokens:
            gaps.add(now - self._last_output_at, total - self._timed_tokens)
            if total > self._first_chunk_tokens:
                stats.itl = gaps.total / (total - self._first_chunk_tokens)
        self._last_output_at = now
        self._timed_tokens = total

    def _take_running_counts(self, chunk: Json, of_one_choice: bool) -> None:
        stats = self._stats
        if chunk.get("type") == "message_start":
            # Its output count is a placeholder.
            self._read_counts(_object(chunk.get("message")))
            return
        tokens = self._read_counts(_object(chunk.get("response")) or chunk)
        # Some servers fill every chunk's usage with zeros.
        if tokens is None or (tokens == 0 and self._stats.has_output):
            return
        # With n > 1, running counts and all of llama.cpp's are for one choice; others are totals.
        index = self._last_choice if "choices" in chunk else _count(chunk.get("index")) or 0
        running = index in self._tokens_by_choice or not self._is_finished.get(index)
        if "timings" in chunk or "tokens_predicted" in chunk or (of_one_choice and running):
            self._tokens_by_choice[index] = tokens
            tokens = sum(self._tokens_by_choice.values())
        elif stats.estimated and self.gaps and tokens > self._first_chunk_tokens:
            stats.itl = self.gaps.total / (tokens - self._first_chunk_tokens)
        stats.output_tokens = tokens
        stats.estimated = False

    def _read_counts(self, json: Json) -> int | None:
        """Note the input counts that `json` reports, and return its output count."""
        stats = self._stats
        if usage := _object(json.get("usage")):
            self._take_input(usage)
            return _count(usage.get("completion_tokens", usage.get("output_tokens")))
        timings = _object(json.get("timings"))
        if (computed := _count(timings.get("prompt_n"))) is not None:
            stats.cached_tokens = _count(timings.get("cache_n"))
            stats.input_tokens = computed + (stats.cached_tokens or 0)
        stats.input_tokens = _count(json.get("tokens_evaluated")) or stats.input_tokens
        return _count(json.get("tokens_predicted", timings.get("predicted_n")))

    def _take_input(self, usage: Json) -> None:
        stats = self._stats
        tokens = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
        if tokens is None:
            return
        details = _object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        cached = _count(details.get("cached_tokens"))
        if self._endpoint == "messages":
            # Anthropic's input_tokens leaves out what the cache read or wrote.
            cached = _count(usage.get("cache_read_input_tokens"))
            tokens += (cached or 0) + (_count(usage.get("cache_creation_input_tokens")) or 0)
        stats.input_tokens = tokens or stats.input_tokens or 0
        if cached is not None:
            stats.cached_tokens = cached


def _choices_asked_for(body: Json) -> int:
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and not any(isinstance(each, int) for each in prompt)
    return (_count(body.get("n")) or 1) * (len(body["prompt"]) if is_batch else 1)


def _object(value: Any) -> Json:
    return value if type(value) is dict else {}


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def _text_size(said: Any) -> int:
    return max(1, len(jsonio.dumps(said)) // _BYTES_PER_TOKEN)
