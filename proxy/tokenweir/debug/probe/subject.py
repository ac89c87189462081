"""The server under test, the requests to it, and the form of a finding."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenweir.apis.base import Json
from tokenweir.apis.endpoints import classify, usual_path
from tokenweir.apis.usage import Counts, as_object, read_counts
from tokenweir.backends.client.response import UpstreamResponse
from tokenweir.backends.replica import Replica
from tokenweir.backends.spoken_apis import shows_a_route
from tokenweir.core.reply import Reply
from tokenweir.net.headers import Headers
from tokenweir.net.sse import Framer
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, reports_error

Verdict = Literal["yes", "no", "could not tell"]
#: The servers that take `chat_template_kwargs` and `ignore_eos`.
SELF_HOSTED = ("vllm", "vllm-legacy", "vllm-any", "sglang", "llamacpp", "tokenweir")
_LARGEST_REPLY = 4 * 2**20
_REFUSALS = (400, 404, 405, 422, 501)


class Finding(NamedTuple):
    verdict: Verdict
    #: What was seen.
    evidence: str = ""


def unclear(evidence: str) -> Finding:
    return Finding("could not tell", evidence)


class Refused(Exception):
    """The server answered with an error."""

    def __init__(self, reply: Reply) -> None:
        json = as_object(reply._peek())
        said = as_object(json.get("error")).get("message") or json.get("error")
        said = said or json.get("message") or json.get("detail")
        super().__init__(f"status {reply.status}" + (f": {said}" if said else ""))
        self.status = reply.status
        #: Whether it will not do this, as against being busy, broken or locked.
        self.is_final = reply.status in _REFUSALS or reply.status < 300
        self.lacks_the_path = shows_a_route(reply) is False


class Turn(NamedTuple):
    """A chat reply."""

    message: Json
    #: Whether it ran into the limit on tokens, and so may not show all that it would have.
    is_cut: bool
    counts: Counts

    @property
    def text(self) -> str:
        return content if isinstance(content := self.message.get("content"), str) else ""


@dataclass
class Subject:
    replica: Replica
    model: str
    dialect: str | None
    #: In tokens, if the server says.
    context: int | None
    #: Seconds for each request.
    patience: float
    #: The APIs whose paths it has, but on which it does not answer properly.
    broken_apis: set[str] = field(default_factory=set)
    #: The requests that it runs at once, if it says.
    slots: int | None = None

    def chat_body(self, prompt: str | list[Json], most: int, thinks: bool = False) -> Json:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.dialect == "openai":  # Its reasoning models refuse the other two fields.
            return {"messages": messages, "max_completion_tokens": most}
        body: Json = {"messages": messages, "max_tokens": most, "temperature": 0}
        if self.dialect in SELF_HOSTED:
            body["chat_template_kwargs"] = {"enable_thinking": thinks}
        return body

    async def chat(
        self, prompt: str | list[Json], most: int, thinks: bool = False, **fields: Any
    ) -> Turn:
        json = await self.post("chat", self.chat_body(prompt, most, thinks) | fields)
        choice = first_of(json, "choices")
        is_cut = choice.get("finish_reason") == "length"
        return Turn(as_object(choice.get("message")), is_cut, read_counts(json))

    async def post(self, endpoint: str, body: Json) -> Json:
        async with self._answer(endpoint, body) as answer:
            reply = await _read(answer)
        if reply.is_error:
            raise Refused(reply)
        return as_object(reply._peek())

    @contextlib.asynccontextmanager
    async def stream(self, endpoint: str, body: Json) -> AsyncIterator[AsyncIterator[Json]]:
        """Leaving before the last event hangs up."""

        async def events() -> AsyncIterator[Json]:
            framer, size = Framer(_LARGEST_REPLY), 0
            while size < _LARGEST_REPLY:
                size += len(data := await answer.read())
                for event in framer.feed(data) if data else framer.finish():
                    if reports_error(json := as_object(event._peek())):
                        raise Failure(f"the stream ended with {Refused(Reply(json))}", 502)
                    yield json
                if not data:
                    return

        async with self._answer(endpoint, body | {"stream": True}) as answer:
            yield events()

    async def whole_stream(self, endpoint: str, body: Json) -> list[Json]:
        async with self.stream(endpoint, body) as events:
            return [json async for json in events if json]

    @contextlib.asynccontextmanager
    async def _answer(self, endpoint: str, body: Json) -> AsyncIterator[UpstreamResponse]:
        sent = Headers({"Content-Type": "application/json"})
        if endpoint == "messages":
            sent["anthropic-version"] = "2023-06-01"
        target = classify("POST", usual_path(endpoint))
        data = jsonio.dumps({"model": self.model} | body)
        try:
            async with asyncio.timeout(self.patience):
                answer = await self.replica.send("POST", target, "", sent, data)
                with contextlib.closing(answer):
                    if answer.status >= 300:
                        raise Refused(await _read(answer))
                    yield answer
        except TimeoutError:
            raise Failure(f"no answer within {self.patience:g} s (--timeout)", 504) from None


async def _read(answer: UpstreamResponse) -> Reply:
    return Reply._from_wire(await answer.read_all(_LARGEST_REPLY), answer.status, answer.headers)


def first_of(json: Json, member: str) -> Json:
    items = json.get(member)
    return as_object(items[0]) if isinstance(items, list) and items else {}
