"""Measure a reply as it passes: its tokens, its timing, and whether it came to a proper end."""

from tokenweir.apis import chat, usage
from tokenweir.apis.chat import glance
from tokenweir.apis.deltas import Progress, is_delta
from tokenweir.apis.prompts import choices_for_all_prompts
from tokenweir.apis.shapes import api_of, carries_output
from tokenweir.apis.usage import BYTES_PER_TOKEN, SEVERAL_TOKENS, Counts, estimate_text
from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.net.event import Event
from tokenweir.telemetry.metrics import TOKEN_GAPS
from tokenweir.telemetry.series import Buckets
from tokenweir.util.errors import reports_error

# Beyond this many bytes, a whole reply is not parsed for the meter's sake.
_LARGE_REPLY = 2**20


class TokenMeter:
    def __init__(self, exchange: Exchange) -> None:
        self._stats = exchange.stats
        self._exchange = exchange
        self.saw_error = False
        self.gaps: Buckets | None = None
        self._progress = Progress()
        self._last_output_at = 0.0
        self._timed_tokens = 0
        self._first_chunk_tokens = 0

    def is_complete(self, end_was_marked: bool) -> bool:
        """Whether a stream that has ended without `[DONE]` is a finished one.

        Where only the closing of the connection marked the end, every choice must have been seen.
        """
        if self.saw_error or not self._exchange.generates:
            return True
        if not (is_finished := self._progress.is_finished):
            return self._progress.has_ended
        expected = 1 if end_was_marked else choices_for_all_prompts(self._exchange.body)
        return all(is_finished.values()) and len(is_finished) >= expected

    @property
    def blank(self) -> bool:
        if self._stats.has_output or self.saw_error or not self._exchange.generates:
            return False
        return self._progress.has_ended or any(self._progress.is_finished.values())

    @property
    def has_said_nothing(self) -> bool:
        """Whether another backend's stream could follow what has come, as if it were the first."""
        ended = self._progress.has_opened or any(self._progress.is_finished.values())
        return self._exchange.generates and not (ended or self._stats.has_output)

    def see_done(self) -> None:
        self._progress.has_ended = True

    def see_reply(self, reply: Reply) -> None:
        api = self._exchange._target.api
        if reply.status >= 300 or not api.may_cost_tokens(self._exchange.method):
            return
        stats, data, size = self._stats, reply._bytes or b"", None
        if not api.generates:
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
        self._progress.has_ended = True
        self.saw_error = reports_error(json)
        stats.has_output = carries_output(json)
        tokens = self._take_input(usage.read_counts(json))
        # From a server, zeros beside an output mean that it did not count.
        is_uncounted = tokens is None or (tokens == 0 and self._exchange.backend is not None)
        if is_uncounted and stats.has_output:
            tokens = max(1, (size or usage.size_of_output(json)) // BYTES_PER_TOKEN)
            stats.input_tokens = stats.input_tokens or None
            stats.estimated = True
        stats.output_tokens = tokens or 0

    def see_token(self, data: bytes, now: float, may_be_call: bool) -> int | None:
        """Count a chunk that just goes on with a choice's text, and give that choice's index.

        With `may_be_call`, also one that goes on with a tool call. Any other is for `see_event`.
        """
        progress = self._progress
        if not progress.flowing:
            return None
        try:
            chunk = glance(data)
        except ValueError:
            return None
        (choice,) = chunk.choices
        delta = choice.delta
        text = delta.content or delta.reasoning_content or delta.reasoning or choice.text
        if delta.tool_calls:
            is_lone = may_be_call and not text and len(delta.tool_calls) == 1
            text = delta.tool_calls[0].function.arguments if is_lone else None
        index = choice.index
        if not text or index not in progress.flowing:
            return None
        progress.last_choice = index
        stats = self._stats
        stats.estimated = True
        stats.output_tokens = total = stats.output_tokens + 1
        if chunk.usage and stats.input_tokens and (tokens := usage.running_output(chunk.usage)):
            progress.tokens_by_choice[index] = tokens
            stats.output_tokens, stats.estimated = sum(progress.tokens_by_choice.values()), False
        elif chunk.usage or chunk.timings:
            timings = {"timings": chunk.timings} if chunk.timings else {}
            self._take_counts(
                chat.counts_beside_choice({"usage": chunk.usage, **timings}, progress)
            )
        elif len(text) >= SEVERAL_TOKENS:
            stats.output_tokens += estimate_text(text) - 1
        elif now is self._last_output_at and (gaps := self.gaps):
            # It came in the same read as the last, so its gap is zero.
            gaps.counts[0] += 1
            self._timed_tokens = total
            stats.itl = gaps.total / (total - self._first_chunk_tokens or 1)
            return index
        self._time_output(now)
        return index

    def see_delta(self, event: Event, now: float) -> bool:
        """As `see_token`, for the APIs whose events are named."""
        stats = self._stats
        if not (stats.has_output and is_delta(event._event)):
            return False
        if not (text := usage.text_of_plain_delta(event._bytes or b"")):
            return False
        stats.estimated = True
        stats.output_tokens += estimate_text(text)
        self._time_output(now)
        return True

    def see_event(self, event: Event, now: float) -> None:
        json, output, counts = event._peek(), 0, None
        if event._bytes is not None:
            # Servers differ on what some paths mean, so the events have the last word.
            api = self._exchange._target.api
            reader = api if api.recognises(json) else api_of(json)
            output, counts = reader.follow(json, self._progress)
        stats = self._stats
        if output:
            stats.has_output = stats.estimated = True
            stats.output_tokens += output
        elif event.is_error:
            self.saw_error = True
        if counts is not None:
            self._take_counts(counts)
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

    def _take_counts(self, reported: Counts) -> None:
        stats, progress = self._stats, self._progress
        tokens = self._take_input(reported)
        # Some servers fill every chunk's usage with zeros.
        if tokens is None or (tokens == 0 and self._stats.has_output):
            return
        if reported.is_of_choice:
            progress.tokens_by_choice[progress.last_choice] = tokens
            tokens = sum(progress.tokens_by_choice.values())
        elif stats.estimated and self.gaps and tokens > self._first_chunk_tokens:
            stats.itl = self.gaps.total / (tokens - self._first_chunk_tokens)
        stats.output_tokens = tokens
        stats.estimated = False

    def _take_input(self, reported: Counts) -> int | None:
        """Note the input counts, and return the output count."""
        stats = self._stats
        # In a stream, a zero stands for a count that is yet to come.
        if reported.input or (reported.input == 0 and self._progress.has_ended):
            stats.input_tokens = reported.input or stats.input_tokens or 0
        if reported.cached is not None:
            stats.cached_tokens = reported.cached or stats.cached_tokens or 0
        return reported.output
