"""Send the chat request that a translation made: to be answered, or to have its tokens counted."""

from collections.abc import Awaitable, Callable

from tokenweir.apis.endpoints import Target, classify
from tokenweir.apis.tokenize import COUNT_CHAT
from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.chat_request import estimate_tokens
from tokenweir.apis.translate.repairs import repaired
from tokenweir.backends.client.response import BufferedResponse, UpstreamResponse
from tokenweir.backends.spoken_apis import shows_a_route
from tokenweir.core.reply import Reply
from tokenweir.net.body_budget import UNCOUNTED
from tokenweir.net.headers import Headers
from tokenweir.pipeline.translation import CHAT
from tokenweir.util import jsonio

Send = Callable[[Target, Json], Awaitable[UpstreamResponse]]
# llama-server refuses some requests with a 500.
_REFUSED = (400, 413, 422, 500)
_MOST_REPAIRS = 6
_VLLM_COUNTER = classify("POST", "/tokenize")
_COUNTERS = {
    **dict.fromkeys(("tokenweir", "llamacpp"), classify("POST", COUNT_CHAT)),
    **dict.fromkeys(("vllm", "vllm-any", "vllm-legacy"), _VLLM_COUNTER),
}
# Old versions of vLLM refuse any other field there.
_PROMPT_FIELDS = (
    *("model", "messages", "tools", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)
# vLLM lists every token beside their count. This is enough for a million of them.
_LARGEST_COUNT_REPLY = 8 * 2**20


async def send_chat(send: Send, json: Json, target: Target = CHAT) -> UpstreamResponse:
    """The client cannot mend a request that we wrote, so we do."""
    for _ in range(_MOST_REPAIRS):
        if (upstream := await send(target, json)).status not in _REFUSED:
            return upstream
        refusal = await _look_at(upstream, UNCOUNTED)
        error = refusal._peek() or (refusal._bytes or b"").decode(errors="replace")
        if (mended := repaired(json, upstream.status, error)) is None:
            return upstream
        upstream.close()
        json = mended
    return await send(target, json)


async def count_tokens(send: Send, json: Json, dialect: str | None) -> UpstreamResponse:
    """The server's count, or else an estimate that errs high."""
    if counter := _COUNTERS.get(dialect or ""):
        asked = json
        if counter is _VLLM_COUNTER:
            asked = {name: json[name] for name in _PROMPT_FIELDS if name in json}
        upstream = await send_chat(send, asked, counter)
        reply = await _look_at(upstream, _LARGEST_COUNT_REPLY)
        # The engine refuses to count only what it would refuse to answer.
        cannot_count = reply.status in _REFUSED and dialect != "tokenweir"
        if reply.status >= 300 and not cannot_count and shows_a_route(reply) is not False:
            return upstream
        upstream.close()
        said = reply._peek() if reply.status == 200 else None
        count = said.get("input_tokens", said.get("count")) if isinstance(said, dict) else None
        if type(count) is int:
            return _counted(count)
    return _counted(estimate_tokens(json))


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


def _counted(tokens: int) -> UpstreamResponse:
    body = jsonio.dumps({"object": "response.input_tokens", "input_tokens": tokens})
    return BufferedResponse(200, Headers({"Content-Type": "application/json"}), body)
