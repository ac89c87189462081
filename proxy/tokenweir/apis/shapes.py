"""For JSON that comes without a path: pick the API by its shape."""

from collections.abc import Container
from typing import Any

from tokenweir.apis.assembly import settled
from tokenweir.apis.base import Api, Json
from tokenweir.apis.chat import Chat
from tokenweir.apis.deltas import Reading
from tokenweir.apis.endpoints import APIS
from tokenweir.apis.messages import is_from_its_client
from tokenweir.net.event import Event
from tokenweir.util import jsonio

_READERS = sorted(
    (api for api in APIS.values() if "recognises" in vars(api)), key=lambda api: api.is_catch_all
)


def api_of(json: Json) -> type[Api]:
    for api in _READERS:
        if api.recognises(json):
            return api
    return Api


def carries_output(json: Any) -> bool:
    """Whether a reply or chunk holds something generated: text, reasoning or a tool call."""
    # This runs for every token, so the usual shape is not looked up.
    return isinstance(json, dict) and (Chat if "choices" in json else api_of(json)).has_output(json)


def read_event(json: Json) -> Reading:
    return api_of(json).read_event(json)


class Assembler:
    """Give it each event of a stream, in any endpoint's format, then ask for the `json`."""

    def __init__(self) -> None:
        self._whole: Json = {}
        self._apis: set[type[Api]] = set()

    def add(self, event: Event) -> None:
        """It takes a copy, so later edits of the event do not reach it."""
        json = event._peek() and jsonio.loads(event._current_bytes() or b"{}", "replace")
        if json and not event.is_error:
            self._apis.add(api := api_of(json))
            api.assemble(self._whole, json)

    @property
    def json(self) -> Json:
        """The reply so far. A Responses stream has its output only in its last event."""
        whole: Json = settled(self._whole)
        for api in self._apis:
            api.finish_assembly(whole)
        return whole


def path_for(body: Json, headers: Container[str]) -> str:
    """Where a request was most likely meant to go."""
    if "messages" in body:
        is_anthropics = "system" in body or is_from_its_client(headers)
        return "/v1/messages" if is_anthropics else "/v1/chat/completions"
    if "prompt" in body and "input" not in body:
        return "/completion" if "n_predict" in body else "/v1/completions"
    if "documents" in body:
        return "/v1/rerank"
    if "voice" in body:
        return "/v1/audio/speech"
    if "input" not in body:
        return "/v1/chat/completions"
    given = body["input"]
    is_batch = isinstance(given, list) and not any(isinstance(item, dict) for item in given)
    is_embedder = "embed" in str(body.get("model")).lower()
    has_options = not body.keys().isdisjoint({"encoding_format", "dimensions"})
    return "/v1/embeddings" if is_batch or is_embedder or has_options else "/v1/responses"
