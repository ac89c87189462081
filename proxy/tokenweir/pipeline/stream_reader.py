"""The backend's end of a stream. Plain tokens that no plugin wants go straight to the client.

Waking a task and its stack of generators is most of what a lone token would cost, so where the
HTTP client allows it, such a token is dealt with in the socket's read callback.
"""

import itertools
import time
from collections.abc import Iterator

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
        #: What has been read, and not yet looked at.
        self._frames: Iterator[Event | bytes] = iter(())
        self._has_left_over = False

    async def read(self) -> bool:
        """Get more for `next_event`, and say whether the body goes on."""
        upstream, framer, extra_usage = self.upstream, self._framer, self._extra_usage
        if framer.has_ended:
            upstream.expect_end()
            data = b""
        elif self._stages.are_bypassed():
            data = await upstream.read_past(self._pass_on)
        else:
            data = await upstream.read()
        if self._has_left_over:
            self._has_left_over = False
            return True
        self.read_at = time.monotonic()
        if extra_usage is not None and extra_usage.must_look_ahead(data):
            data = await extra_usage.look_ahead(data, upstream)
        self._frames = iter(framer.split(data) if data else await framer.last_events())
        return bool(data)

    def _pass_on(self, data: bytes) -> bool:
        """Whether `data` was all tokens, and the client has taken them."""
        if self._extra_usage is not None and self._extra_usage.must_look_ahead(data):
            return False
        self.read_at = now = time.monotonic()
        self._frames = iter(self._framer.split(data))
        if event := self.next_event(True):
            self._frames = itertools.chain((event,), self._frames)
        elif self._writer.write_tokens(now) and not self._framer.has_ended:
            return True
        self._has_left_over = True
        return False

    def next_event(self, is_bypassed: bool) -> Event | None:
        """The next for the chain. The tokens before it that bypass the chain go to the writer.

        One at a time, so that the stats never run ahead of the event that a plugin has. The meter
        has seen an event whose `continues` is set, and no other.
        """
        meter, writer, now = self._meter, self._writer, self.read_at
        extra_usage, comments = self._extra_usage, self._stages.comments
        for frame in self._frames:
            if not isinstance(frame, bytes):
                if not (is_bypassed and meter.see_delta(frame, now)):
                    return frame
                writer.put_frame(frame)
            else:
                line = extra_usage.hide_in_token(frame) if extra_usage else frame
                choice = meter.see_token(frame, now, is_bypassed and line is not None)
                if choice is None:
                    return Event._from_line(frame)
                if line is None:
                    assert extra_usage is not None
                    extra_usage.hide(event := Event._from_line(frame, choice))
                    return event
                if not is_bypassed:
                    return Event._from_line(line, choice)
                writer.put_token(line)
            if comments:
                for comment in comments:
                    if text := comment():
                        writer.put_comment(text)
        return None
