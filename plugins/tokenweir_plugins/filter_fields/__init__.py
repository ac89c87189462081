import functools
import re
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenweir import Endpoint, Event, Exchange, Reject, Reply, TranslationEdits, hookimpl
from tokenweir_plugins._extension_fields import openai_endpoint
from tokenweir_plugins._off_loop import in_thread_if_large
from tokenweir_plugins.filter_fields import typed_events
from tokenweir_plugins.filter_fields.paths import MISSING, Needed, Paths, look_up, split

_REQUEST_FIELDS = ("response_fields", "requested_fields")
_STORED_RESPONSE = re.compile(r"/responses/[^/]+(/cancel)?$", re.IGNORECASE)
_MAX_PATHS = 256
_MAX_PATH_LENGTH = 256
_NATIVE = ("native", "native_embeddings")

_CHUNK: Needed = {
    **dict.fromkeys(("id", "object", "created", "model"), True),
    "choices": {"index": True, "delta": {"role": True}, "finish_reason": True},
}
_NATIVE_FRAME: Needed = {"index": True, "stop": True}

ByEndpoint = list[str] | dict[Endpoint, list[str]]


@dataclass
class FilterFields:
    """Cut replies down to the fields that the request, or the operator, names."""

    keep: ByEndpoint = field(default_factory=list)
    drop: ByEndpoint = field(default_factory=list)

    @hookimpl
    def on_request(self, exchange: Exchange) -> None:
        self._requested(exchange)

    @hookimpl
    def on_response(self, exchange: Exchange, reply: Reply) -> Coroutine[Any, Any, None] | None:
        filters = self._filters(exchange)
        return _filter_whole(filters, reply) if filters and not reply.is_error else None

    @hookimpl
    def on_stream(self, exchange: Exchange, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        filters = self._filters(exchange)
        return _filtered(filters, events) if filters else events

    def _filters(self, exchange: Exchange) -> list["_Filter"]:
        """The operator's go first, so that a request cannot win back what they remove."""
        requested = self._requested(exchange)
        if not (requested or self.keep or self.drop):
            return []
        endpoint = exchange.endpoint
        if endpoint == "other" and _STORED_RESPONSE.search(exchange.path):
            endpoint = "responses"
        filters = []
        if self.keep and (paths := _for_exchange(self.keep, exchange)):
            filters.append(_Filter("keep", paths, endpoint))
        if self.drop and (paths := _for_exchange(self.drop, exchange)):
            filters.append(_Filter("drop", paths, endpoint))
        if exchange.client_endpoint != exchange.endpoint:
            self._filter_translation(exchange, requested)
        elif requested:
            filters.append(_Filter("flat" if endpoint in _NATIVE else "keep", requested, endpoint))
        return filters

    def _filter_translation(self, exchange: Exchange, requested: list[str]) -> None:
        """The hooks see chat, but these paths are those of the client's API."""
        endpoint, edits = exchange.client_endpoint, TranslationEdits.of(exchange)
        wanted: list[tuple[Literal["keep", "drop"], list[str] | None]] = [
            ("keep", self.keep.get(endpoint) if isinstance(self.keep, dict) else None),
            ("drop", self.drop.get(endpoint) if isinstance(self.drop, dict) else None),
            ("keep", requested),
        ]
        for each in [_Filter(action, paths, endpoint) for action, paths in wanted if paths]:
            edits.reply.append(each.whole_off_loop)
            edits.event.append(each.chunk)

    def _requested(self, exchange: Exchange) -> list[str]:
        # Looked for in every hook: an earlier plugin may have answered before our on_request.
        key, body, state = ("filter_fields", id(self)), exchange.body, exchange.state
        for name in _REQUEST_FIELDS:
            if name in body:
                state[key] = state.get(key, []) + _checked(name, body.pop(name))
        requested: list[str] = state.get(key, [])
        return requested


async def _filter_whole(filters: list["_Filter"], reply: Reply) -> None:
    for each in filters:
        reply.json = await each.whole_off_loop(reply.json)


async def _filtered(filters: list["_Filter"], events: AsyncIterator[Event]) -> AsyncIterator[Event]:
    async for event in events:
        if event.json and not event.is_error:
            for each in filters:
                event.json = each.chunk(event.json)
        yield event


class _Filter:
    def __init__(
        self, action: Literal["keep", "drop", "flat"], paths: list[str], endpoint: Endpoint
    ) -> None:
        self._action = action
        self._paths = paths
        self._endpoint = endpoint
        self._dotted = [path for path in paths if "." in path and "/" not in path]
        self._trees: dict[tuple[str, ...], Paths] = {}

    def whole(self, json: Any) -> Any:
        if self._action == "flat" and isinstance(json, list):
            return [self.whole(each) for each in json]
        if self._action == "flat" and not _is_openai_style(json):
            found = {path: look_up(json, split(path, json)) for path in self._paths}
            return {path: value for path, value in found.items() if value is not MISSING}
        return self._apply(json, None)

    async def whole_off_loop(self, json: Any) -> Any:
        return await in_thread_if_large(json, functools.partial(self.whole, json))

    def chunk(self, json: dict[str, Any]) -> Any:
        if self._endpoint in _NATIVE and not _is_openai_style(json):
            if self._action != "flat":
                return self._apply(json, _NATIVE_FRAME)
            return self.whole(json) if json.get("stop") is True else json
        if self._endpoint in ("responses", "messages"):
            tree = self._tree(json, for_chunks=False)
            return typed_events.filtered(json, tree, keep=self._action != "drop")
        return self._apply(json, _CHUNK)

    def _apply(self, json: Any, needed: Needed | None) -> Any:
        tree = self._tree(json, for_chunks=needed is not None)
        return tree.drop(json, needed) if self._action == "drop" else tree.keep(json, needed)

    def _tree(self, json: Any, for_chunks: bool) -> Paths:
        literal: tuple[str, ...] = ()
        if self._dotted and isinstance(json, dict):
            literal = tuple(path for path in self._dotted if path in json)
        if literal not in self._trees:
            paths = [split(path, json) for path in self._paths]
            if for_chunks:
                paths += [
                    ["delta" if name == "message" else name for name in each] for each in paths
                ]
            self._trees[literal] = Paths(paths)
        return self._trees[literal]


def _is_openai_style(json: Any) -> bool:
    """Servers other than llama.cpp answer /completions and /embeddings as they do under /v1."""
    return isinstance(json, dict) and ("choices" in json or json.get("object") == "list")


def _for_exchange(option: ByEndpoint, exchange: Exchange) -> list[str]:
    if isinstance(option, dict):
        # Fetching a stored response would otherwise be a way round.
        if exchange.endpoint == "other" and _STORED_RESPONSE.search(exchange.path):
            return option.get("responses", option.get("other", []))
        return option.get(exchange.endpoint, option.get(openai_endpoint(exchange), []))
    return option if exchange.endpoint == "chat" else []


def _checked(name: str, paths: Any) -> list[str]:
    if paths is None:
        return []
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        example = '["choices/message/content", "usage"]'
        raise Reject(
            f"{name} must be a list of paths, such as {example}", 400, name, "invalid_type"
        )
    if len(paths) > _MAX_PATHS or any(len(path) > _MAX_PATH_LENGTH for path in paths):
        message = f"{name} takes at most {_MAX_PATHS} paths of {_MAX_PATH_LENGTH} characters"
        raise Reject(message, 400, name, "invalid_value")
    return paths
