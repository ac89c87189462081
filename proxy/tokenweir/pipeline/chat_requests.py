"""Send the chat request that a translation made: to be answered, or to have its tokens counted."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from tokenweir.apis.endpoints import Target, classify
from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_request import estimate_tokens
from tokenweir.apis.translate.repairs import repaired
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.backends.spoken_apis import shows_a_route
from tokenweir.core.reply import Reply
from tokenweir.net.body_budget import UNCOUNTED
from tokenweir.net.headers import Headers
from tokenweir.pipeline.translation import CHAT, COUNT_IN_CHAT
from tokenweir.util import jsonio

T = TypeVar("T")
Send = Callable[[Target, Json], Awaitable[UpstreamResponse]]
# llama-server refuses some requests with a 500.
_REFUSED = (400, 413, 422, 500)
_MOST_REPAIRS = 6
_TOKENIZE, _APPLY_TEMPLATE = classify("POST", "/tokenize"), classify("POST", "/apply-template")
# Old versions of vLLM refuse any other field there.
_PROMPT_FIELDS = (
    *("model", "messages", "tools", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)
# Servers list every token. This is enough for a million of them.
_LARGEST_COUNT_REPLY = 8 * 2**20


class _Refused(Exception):
    """The server gave an error that the client should see."""

    def __init__(self, answer: UpstreamResponse) -> None:
        self.answer = answer


async def send_chat(send: Send, json: Json, target: Target = CHAT) -> UpstreamResponse:
    """The client cannot mend a request that we wrote, so we do."""
    for _ in range(_MOST_REPAIRS):
        if (upstream := await send(target, json)).status not in _REFUSED:
            return upstream
        error = (await _look_at(upstream, UNCOUNTED))._json_or_text()
        if (mended := repaired(json, upstream.status, error)) is None:
            return upstream
        upstream.close()
        json = mended
    return await send(target, json)


async def count_tokens(send: Send, json: Json, dialect: str | None) -> UpstreamResponse:
    """The server's count, or else an estimate that errs high."""
    try:
        count = await _count_at_server(send, json, dialect or "")
    except _Refused as refused:
        return refused.answer
    body = {"object": "response.input_tokens", "input_tokens": count or estimate_tokens(json)}
    return BufferedResponse(200, Headers({"Content-Type": "application/json"}), jsonio.dumps(body))


async def _count_at_server(send: Send, json: Json, dialect: str) -> int | None:
    async def ask(target: Target, request: Json, member: str, kind: type[T]) -> T | None:
        upstream = await send_chat(send, request, target)
        reply = await _look_at(upstream, _LARGEST_COUNT_REPLY)
        # The engine refuses to count only what it would refuse to answer.
        cannot_count = reply.status in _REFUSED and dialect != "tokenweir"
        if reply.status >= 300 and not cannot_count and shows_a_route(reply) is not False:
            raise _Refused(upstream)
        upstream.close()
        said = reply._peek() if reply.status == 200 else None
        return said[member] if isinstance(said, dict) and type(said.get(member)) is kind else None

    if dialect.startswith("vllm"):
        prompt = {name: json[name] for name in _PROMPT_FIELDS if name in json}
        return await ask(_TOKENIZE, prompt, "count", int)
    if dialect not in ("tokenweir", "llamacpp"):
        return None
    if (count := await ask(COUNT_IN_CHAT, json, "input_tokens", int)) or dialect != "llamacpp":
        return count
    # An older llama-server needs two steps, which would count an image as a few tokens.
    if any(isinstance(each.get("content"), list) for each in json.get("messages", ())):
        return None
    if text := await ask(_APPLY_TEMPLATE, json, "prompt", str):
        request = {"model": json.get("model"), "content": text, "add_special": True}
        return len(await ask(_TOKENIZE, request, "tokens", list) or ())
    return None


async def lacks_the_path(upstream: UpstreamResponse) -> bool:
    """Whether the answer says so, in which case it is closed."""
    if upstream.status not in (404, 405, 501):
        return False
    if is_lacking := not shows_a_route(await _look_at(upstream, UNCOUNTED)):
        upstream.close()
    return is_lacking


async def _look_at(upstream: UpstreamResponse, enough: int) -> Reply:
    """The body, or the start of a long one. It can be read again."""
    try:
        upstream.unread(body := await upstream.read_all(enough))
    except BaseException:
        upstream.close()
        raise
    return Reply._from_wire(body, upstream.status, upstream.headers)
