"""A backend that needs no model: it says the prompt back, a word to a token."""

import asyncio
import collections
import contextlib
import math
import re
from collections.abc import Callable, Iterable

from tokenweir.apis.endpoints import APIS, classify
from tokenweir.apis.prompts import choices_in
from tokenweir.apis.shapes import carries_output
from tokenweir.backends.client.http_client import HttpClient
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse, fell_silent
from tokenweir.backends.replica import Replica
from tokenweir.config.mock import MockOptions
from tokenweir.config.model import Config
from tokenweir.core.exchange import Exchange
from tokenweir.net.headers import Headers
from tokenweir.net.upload import Upload
from tokenweir.net.url import Address
from tokenweir.text.fields import request_texts
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject, StreamCut

#: Bytes to send, seconds to wait, or something to do.
Step = bytes | float | Callable[[], None]
# A prompt of megabytes, said back by every choice, would be gigabytes of chunks.
_MAX_WORDS = 16_384


class ScriptedResponse(BufferedResponse):
    """An answer whose body comes step by step."""

    def __init__(self, status: int, headers: Headers, steps: Iterable[Step], idle: float) -> None:
        super().__init__(status, headers, b"")
        self.length = None
        #: What has not been played. Once closed, it is what the backend was spared.
        self.steps = collections.deque(steps)
        self._idle = idle
        self._interruption: asyncio.Future[StreamCut] = asyncio.get_running_loop().create_future()

    async def read(self) -> bytes:
        data = await super().read()
        while not data and self.steps:
            step = self.steps[0]
            await self._wait(step if isinstance(step, float) else 0)
            self.steps.popleft()
            if isinstance(step, bytes):
                data = step
            elif callable(step):
                step()
        return data

    async def _wait(self, seconds: float) -> None:
        """The idle timeout goes by the script, not the clock, so a busy machine fails no test."""
        if seconds:
            await asyncio.wait([self._interruption], timeout=min(seconds, self._idle))
        else:
            await asyncio.sleep(0)
        if self._interruption.done():
            raise self._interruption.result()
        if seconds > self._idle:
            raise fell_silent(self._idle)

    @property
    def at_end(self) -> bool:
        return super().at_end and not self.steps

    def interrupt(self, reason: StreamCut) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):
            self._interruption.set_result(reason)


class MockReplica(Replica):
    def __init__(self, name: str, options: MockOptions, config: Config) -> None:
        address, connection = Address.parse("http://mock"), HttpClient(name, config)
        super().__init__(name, address, connection, dialect="generic")
        self.url = None
        self.declare_apis(APIS if options.apis is None else options.apis)
        self._options = options
        self._idle = config.timeouts.idle
        #: Answers a request as it arrived. The test kit puts its script here.
        self.answer: Callable[[Exchange], UpstreamResponse] = self.improvise

    async def _request(
        self,
        method: str,
        path: str,
        query: str,
        sent: Headers,
        body: bytes | Upload,
        patience: float | None = None,
    ) -> UpstreamResponse:
        target = classify(method, path)
        request = Exchange(method, target, sent)
        with contextlib.suppress(ValueError):
            json = jsonio.loads(body) if isinstance(body, bytes) else None
            request.body = json if isinstance(json, dict) else {}
        is_probe = patience is not None
        return self.improvise(request) if is_probe else self.answer(request)

    def improvise(self, request: Exchange) -> UpstreamResponse:
        if request.generates:
            return self._generate(request)
        status, json = 200, request._target.api.sample_reply(request.body, self.backend_name)
        if json is None:
            status, json = 404, Reject(f"A mock backend does not serve {request.path}.", 404).json
        return BufferedResponse(status, json_headers(), jsonio.dumps(json))

    def _generate(self, request: Exchange) -> UpstreamResponse:
        texts = request_texts(request)
        text = self._options.reply
        if text is None:
            text = next((each.value for each in reversed(texts) if each.role == "user"), "")
        api, choices = request._target.api, choices_in(request.body)
        words, most = words_of(text), _MAX_WORDS // choices
        if request.max_output_tokens is not None:
            most = min(most, request.max_output_tokens)
        model = request.body.get("model") or self.backend_name
        reply = api.text_reply(request.id, model, "".join(words[:most]), len(words) > most)
        said = len(words[:most])
        read = sum(len(each.value.split()) for each in texts)
        reply |= api.usage(read, said * api.repeat_choice(reply, choices))
        gap = 1 / (self._options.tokens_per_second or math.inf)
        if request.body.get("stream") is not True:
            return ScriptedResponse(
                200, json_headers(), [gap * said, jsonio.dumps(reply)], math.inf
            )
        steps: list[Step] = []
        for event in api.events(request.body, reply, words_of):
            steps += [gap] if gap and carries_output(event._peek()) else []
            steps.append(event._encode())
        steps += filter(None, [api.terminator])
        return ScriptedResponse(200, stream_headers(), steps, self._idle)


def words_of(text: str) -> list[str]:
    """Each word with the space before it, as tokenizers cut text."""
    return re.findall(r"\s*\S+|\s+", text)


def json_headers() -> Headers:
    return Headers({"Content-Type": "application/json"})


def stream_headers() -> Headers:
    return Headers({"Content-Type": "text/event-stream"})
