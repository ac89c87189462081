"""The backend's end of a stream. Plain tokens that no plugin wants go straight to the client.

Waking a task and its stack of generators is most of what a lone token would cost, so where the
HTTP client allows it, such a token is dealt with in the socket's read callback.
"""

import itertools
import time
from collections.abc import Iterator, Sequence

from tokenweir.apis.optional_usage import ExtraUsage
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.net import sse
from tokenweir.net.event import Event
from tokenweir.pipeline.stream_writer import StreamWriter
from tokenweir.pipeline.token_meter import TokenMeter
from tokenweir.plugin_host.stream_stages import StreamStages


class StreamReader:
    read_at = 0.0

    def __init__(
        self,
        upstream: UpstreamResponse,
        framer: sse.Framer,
        extra_usage: ExtraUsage | None,
        meter: TokenMeter,
        stages: StreamStages,
        writer: StreamWriter,
    ) -> None:
        self.upstream = upstream
        self._framer = framer
        self._extra_usage = extra_usage
        self._meter = meter
        self._stages = stages
        self._writer = writer
        self._is_bypassed = False
        self._left_over: Iterator[Event] | None = None

    async def read(self) -> tuple[Iterator[Event], bool]:
        """The next events for the chain, and whether the body goes on.

        The meter has seen those whose `continues` is set, and no others.
        """
        upstream, extra_usage = self.upstream, self._extra_usage
        self._is_bypassed = self._stages.are_bypassed()
        data = await (upstream.read_past(self._pass_on) if self._is_bypassed else upstream.read())
        if (events := self._left_over) is not None:
            self._left_over = None
            return events, True
        self.read_at = time.monotonic()
        if extra_usage is not None and extra_usage.must_look_ahead(data):
            data = await extra_usage.look_ahead(data, upstream)
        return self._sift(self._framer.split(data) if data else self._framer.finish()), bool(data)

    def _pass_on(self, data: bytes) -> bool:
        """Whether `data` was all tokens, and the client has taken them."""
        if self._extra_usage is not None and self._extra_usage.must_look_ahead(data):
            return False
        self.read_at = time.monotonic()
        events = self._sift(self._framer.split(data))
        for first in events:
            self._left_over = itertools.chain((first,), events)
            return False
        if self._writer.write_tokens(self.read_at):
            return True
        self._left_over = events
        return False

    def _sift(self, frames: Sequence[Event | bytes]) -> Iterator[Event]:
        """Lazy, so that the stats never run ahead of the event that a plugin has."""
        stages, writer, extra_usage = self._stages, self._writer, self._extra_usage
        see_token, now = self._meter.see_token, self.read_at
        for frame in frames:
            event: Event | None = None
            if isinstance(frame, bytes):
                if (choice := see_token(frame, now)) is None:
                    event = Event._from_line(frame)
                elif not (line := extra_usage.hide_in_token(frame) if extra_usage else frame):
                    assert extra_usage is not None
                    extra_usage.hide(event := Event._from_line(frame, choice))
                elif self._is_bypassed:
                    writer.put_token(line)
                else:
                    event = Event._from_line(line, choice)
            elif self._is_bypassed and self._meter.see_delta(frame, now):
                writer.put_frame(frame)
            else:
                event = frame
            if event is None:
                for comment in stages.comments:
                    if text := comment():
                        writer.put_comment(text)
                continue
            yield event
            self._is_bypassed = stages.may_be_bypassed and stages.are_bypassed()
