"""Which APIs a server answers. A 200 is not enough: the reply must have the API's shape."""

from collections.abc import Callable

from tokenweir.apis.base import Json
from tokenweir.apis.endpoints import APIS
from tokenweir.apis.shapes import carries_output
from tokenweir.backends.embedded import Engine
from tokenweir.debug.probe.subject import Finding, Refused, Subject, first_of, unclear

_PROMPT = "Say hello."
# The least that OpenAI's Responses takes.
_TOKENS = 16
#: By endpoint, whether a reply has its shape.
SHAPES: dict[str, Callable[[Json], object]] = {
    "chat": lambda json: isinstance(first_of(json, "choices").get("message"), dict),
    "completions": lambda json: isinstance(first_of(json, "choices").get("text"), str),
    "responses": lambda json: json.get("object") == "response" and "output" in json,
    "messages": lambda json: json.get("type") == "message" and "content" in json,
    "embeddings": lambda json: first_of(json, "data").get("embedding"),
    "rerank": lambda json: "relevance_score" in first_of(json, "results"),
}
#: The proxy can translate these to chat.
TRANSLATED = ("responses", "messages")
_IS_TRANSLATED = Finding("no", "the proxy translates it to chat")


def _request(subject: Subject, endpoint: str) -> Json:
    bodies: dict[str, Json] = {
        "chat": subject.chat_body(_PROMPT, _TOKENS),
        "completions": {"prompt": "1, 2, 3,", "max_tokens": 4},
        "responses": {"input": _PROMPT, "max_output_tokens": _TOKENS, "store": False},
        "messages": {"messages": [{"role": "user", "content": _PROMPT}], "max_tokens": _TOKENS},
        "embeddings": {"input": _PROMPT},
        "rerank": {"query": "A greeting", "documents": ["Hello."]},
    }
    return bodies[endpoint]


async def answers(endpoint: str, subject: Subject) -> Finding:
    if endpoint in TRANSLATED and isinstance(subject.replica, Engine):
        return _IS_TRANSLATED
    body = _request(subject, endpoint)
    try:
        json = await subject.post(endpoint, body)
    except Refused as refusal:
        if not refusal.lacks_the_path:
            subject.broken_apis |= {endpoint} if refusal.is_final else set()
            raise
        if endpoint in TRANSLATED:
            return _IS_TRANSLATED
        return Finding("no", str(refusal) if refusal.status == 501 else "")
    problem = None if SHAPES[endpoint](json) else "status 200, with a reply of another shape"
    if not problem and endpoint in TRANSLATED:
        problem = await _problem_with_stream(endpoint, subject, body)
    if problem:
        subject.broken_apis.add(endpoint)
        return Finding("no", problem)
    if APIS[endpoint].generates and not carries_output(json):
        return unclear(f"the reply has the right shape, but no output within {_TOKENS} tokens")
    return Finding("yes")


async def _problem_with_stream(endpoint: str, subject: Subject, body: Json) -> str | None:
    """Agents always stream these APIs."""
    try:
        events = await subject.whole_stream(endpoint, body)
    except Refused as refusal:
        if not refusal.is_final:
            raise
        return f"it refuses to stream, with {refusal}"
    is_complete = any(json.get("type") in APIS[endpoint].last_events for json in events)
    return None if is_complete else "a whole reply works, but a stream lacks its last event"
