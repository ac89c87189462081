"""Measure a reply as it passes: its tokens, its timing, and whether it came to a proper end."""

from typing import Any

import msgspec

from tokenweir.apis import usage
from tokenweir.apis.content import carries_output, choice_has_output, choices_of
from tokenweir.apis.endpoints import GENERATING
from tokenweir.apis.usage import BYTES_PER_TOKEN, SEVERAL_TOKENS, Counts, as_count, estimate_chunk
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net.event import Event
from tokenweir.telemetry.metrics import TOKEN_GAPS
from tokenweir.telemetry.series import Buckets
from tokenweir.util import jsonio
from tokenweir.util.errors import reports_error

Json = dict[str, Any]
_LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop")
# Beyond this many bytes, a whole reply is not parsed for the meter's sake.
_LARGE_REPLY = 2**20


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


class TokenMeter:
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
        #: Of a Messages stream, whose events each report a part of it.
        self._usage_so_far: Json = {}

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
        if reply.status >= 300 or not _may_cost_tokens(self._exchange):
            return
        stats, data, size = self._stats, reply._bytes or b"", None
        if self._endpoint not in GENERATING:
            json, _ = usage.outline(usage.usage_at_either_end(data) or data)
            stats.input_tokens = usage.input_in_headers(reply.headers)
            stats.output_tokens = self._take_input(usage.read_counts(json)) or 0
            return
        if len(data) > _LARGE_REPLY:
            json, size = usage.outline(data)
        else:
            json = reply._peek()
        if not json or not isinstance(json, dict):
            return
        self._saw_ending = True
        self.saw_error = reports_error(json)
        stats.has_output = carries_output(json)
        tokens = self._take_input(usage.read_counts(json))
        # From a server, zeros beside an output mean that it did not count.
        is_uncounted = tokens is None or (tokens == 0 and self._exchange.backend is not None)
        if is_uncounted and stats.has_output:
            tokens = max(1, (size or _size_of_output(json)) // BYTES_PER_TOKEN)
            stats.input_tokens = stats.input_tokens or None
            stats.estimated = True
        stats.output_tokens = tokens or 0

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
        text = delta.content or delta.reasoning_content or delta.reasoning or choice.text
        if not text or choice.finish_reason or chunk.error or choice.index not in self._flowing:
            return False
        self._last_choice = event._continues = choice.index
        stats = self._stats
        stats.estimated = True
        stats.output_tokens = total = stats.output_tokens + 1
        if chunk.usage and stats.input_tokens and (tokens := usage.running_output(chunk.usage)):
            self._tokens_by_choice[choice.index] = tokens
            stats.output_tokens, stats.estimated = sum(self._tokens_by_choice.values()), False
        elif chunk.usage or chunk.timings:
            timings = {"timings": chunk.timings} if chunk.timings else {}
            self._take_running_counts({"choices": [], "usage": chunk.usage, **timings}, True)
        elif len(text) >= SEVERAL_TOKENS:
            stats.output_tokens += estimate_chunk(text) - 1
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
        output, may_report = 0, "usage" in chunk or "timings" in chunk or not choices
        if choices and type(choices) is list:
            for choice in choices:
                if type(choice) is dict:
                    self._last_choice = index = as_count(choice.get("index")) or 0
                    if choice.get("finish_reason"):
                        self._is_finished[index] = may_report = True
                    else:
                        self._is_finished.setdefault(index, False)
                    may_report = may_report or "usage" in choice
                    if choice_has_output(choice):
                        output += estimate_chunk(choice.get("delta") or choice.get("text"))
                        self._flowing.add(index)
        else:
            if carries_output(chunk):
                is_audio = str(chunk.get("type")).endswith("audio.delta")
                output = (
                    1 if is_audio else estimate_chunk(chunk.get("delta") or chunk.get("content"))
                )
            self._saw_other_event |= event._bytes is not None
            if "stop" in chunk and "index" in chunk:
                self._is_finished[as_count(chunk["index"]) or 0] = chunk["stop"] is True
            elif chunk.get("stop") is True or chunk.get("type") in _LAST_EVENTS:
                self._saw_ending = True
        stats = self._stats
        if output:
            stats.has_output = stats.estimated = True
            stats.output_tokens += output
        elif event.is_error:
            self.saw_error = True
        if may_report:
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
        kind = chunk.get("type")
        if kind in ("message_start", "message_delta"):
            counts = usage.usage_in(chunk)
            self._usage_so_far |= {name: value for name, value in counts.items() if value}
            chunk = {"usage": self._usage_so_far}
        reported = usage.read_counts(chunk)
        tokens = self._take_input(reported)
        if kind == "message_start":
            # Its output count is a placeholder.
            self._usage_so_far.pop("output_tokens", None)
            return
        # Some servers fill every chunk's usage with zeros.
        if tokens is None or (tokens == 0 and self._stats.has_output):
            return
        # With n > 1, running counts and all of llama.cpp's are for one choice; others are totals.
        index = self._last_choice if "choices" in chunk else as_count(chunk.get("index")) or 0
        running = index in self._tokens_by_choice or not self._is_finished.get(index)
        if reported.is_of_choice or (of_one_choice and running):
            self._tokens_by_choice[index] = tokens
            tokens = sum(self._tokens_by_choice.values())
        elif stats.estimated and self.gaps and tokens > self._first_chunk_tokens:
            stats.itl = self.gaps.total / (tokens - self._first_chunk_tokens)
        stats.output_tokens = tokens
        stats.estimated = False

    def _take_input(self, reported: Counts) -> int | None:
        """Note the input counts, and return the output count."""
        stats = self._stats
        # In a stream, a zero stands for a count that is yet to come.
        if reported.input or (reported.input == 0 and self._saw_ending):
            stats.input_tokens = reported.input or stats.input_tokens or 0
        if reported.cached is not None:
            stats.cached_tokens = reported.cached or stats.cached_tokens or 0
        return reported.output


def _may_cost_tokens(exchange: Exchange) -> bool:
    """A stored reply that is fetched or cancelled shows its usage again."""
    if exchange.endpoint != "other":
        return exchange.endpoint != "models"
    return exchange.method == "POST" and not exchange.path.endswith("/cancel")


def _choices_asked_for(body: Json) -> int:
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and not any(isinstance(each, int) for each in prompt)
    return (as_count(body.get("n")) or 1) * (len(body["prompt"]) if is_batch else 1)


def _size_of_output(json: Json) -> int:
    said = [choice.get("message") or choice.get("text") for choice in choices_of(json)]
    return len(jsonio.dumps(said or json.get("content") or json.get("output")))
