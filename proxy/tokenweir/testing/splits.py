"""Check that where a stream happens to be cut into chunks makes no difference."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenweir.apis.base import Split, in_one_piece
from tokenweir.apis.endpoints import Endpoint
from tokenweir.apis.texts import reply_texts
from tokenweir.testing import builders
from tokenweir.testing.result import Result
from tokenweir.testing.rig import Apis, Rig

_WITH_TOOLS: tuple[Endpoint, ...] = ("chat", "responses", "messages")


def assert_same_at_every_split(
    plugins: object,
    text: str = "",
    *,
    reasoning: str = "",
    tool_calls: builders.Calls | None = None,
    endpoints: Endpoint | Iterable[Endpoint] | None = None,
    request: str | Mapping[str, Any] = "Hello",
    apis: Apis = None,
    **options: Any,
) -> Result:
    """Have the backend say this whole, in one chunk, in two at each position, and letter by letter.

    On each endpoint, the client must get the same every time. Returns the first whole result.
    `apis` is as for `Rig`. Further keywords are those of `Rig.send`.
    """
    __tracebackhide__ = True
    if endpoints is None:
        endpoints = _WITH_TOOLS if reasoning or tool_calls else (*_WITH_TOOLS, "completions")
    results = []
    with Rig(plugins, apis=apis) as rig:
        for endpoint in [endpoints] if isinstance(endpoints, str) else endpoints:
            is_translated = apis is not None and endpoint in _WITH_TOOLS and endpoint not in apis
            spoken = "chat" if is_translated else endpoint
            said = builders.reply(text, endpoint=spoken, reasoning=reasoning, tool_calls=tool_calls)
            whole = rig.send(request, endpoint=endpoint, backend=said, **options)
            if whole.sent is None or (whole.error or {}).get("code") == "plugin_error":
                raise AssertionError(f"On {endpoint}, there is no reply to compare: {whole!r}")
            results.append(whole)
            texts = [each.value for each in reply_texts(said)]
            for split in _splits(max(map(len, texts), default=0)):
                script = builders.events(said, endpoint=spoken, split=split)
                streamed = rig.send(
                    request, endpoint=endpoint, backend=script, stream=True, **options
                )
                if difference := _difference(whole, streamed):
                    cut = ", ".join(repr(list(split(each))) for each in texts)
                    raise AssertionError(f"On {endpoint}, streamed as {cut}, {difference}")
    return results[0]


def _splits(length: int) -> Iterator[Split]:
    def in_two_at(position: int) -> Split:
        return lambda text: filter(None, [text[:position], text[position:]])

    yield in_one_piece
    yield from map(in_two_at, range(1, length))
    yield list


def _difference(whole: Result, streamed: Result) -> str | None:
    if whole.error or streamed.error:
        # What a stream had sent before its error cannot be taken back.
        errors = [result.error and result.error.get("message") for result in (whole, streamed)]
        return _unless_equal("the error", *errors)
    for name in ("text", "reasoning", "tool_calls"):
        if difference := _unless_equal(name, getattr(whole, name), getattr(streamed, name)):
            return difference
    # Responses says it all again at the end, and that is what its SDKs return.
    return _unless_equal("the final reply", _texts(whole), _texts(streamed))


def _texts(result: Result) -> list[tuple[str, str]]:
    texts = [text for text in reply_texts(result.json) if text.kind != "arguments"]
    return sorted((text.kind, text.value) for text in texts)


def _unless_equal(what: str, whole: object, streamed: object) -> str | None:
    if whole == streamed:
        return None
    return f"{what} differs:\n     whole: {whole!r}\n  streamed: {streamed!r}"
