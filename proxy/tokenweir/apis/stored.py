"""The responses and conversations that a server has stored, and the ids that name them."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from tokenweir.apis.other import Other
from tokenweir.apis.responses import Responses
from tokenweir.net.event import Event
from tokenweir.util.errors import Reject


class Stored(Other):
    def __init__(self, path: str, replies_in_json: bool) -> None:
        super().__init__(path)
        self.replies_in_json = replies_in_json

    def error_event(self, error: Reject, last_sent: bytes) -> Event:
        # A stored response can be fetched as a stream too.
        return Responses(self.path).error_event(error, last_sent)


class Reference(NamedTuple):
    id: str
    param: str | None
    #: `own`: the key must have made it. `free`: or else no key has, as it may be made elsewhere.
    #: `loose`: as `free`, and any replica will do.
    rule: Literal["own", "free", "loose"]


def references(path: str, stored_id: str | None, body: dict[str, Any]) -> Iterator[Reference]:
    if stored_id is not None:
        is_conversation = "/conversations" in path.lower().partition(stored_id.lower())[0]
        yield Reference(stored_id, None, "free" if is_conversation else "own")
    for name, value in body.items():
        # Servers written in Go read JSON's keys in any case.
        match name.lower(), value:
            case _, None | "":
                pass
            case "previous_response_id", id:
                yield Reference(str(id), name, "own")
            # On vLLM and SGLang, `request_id` chooses the response's id.
            case ("conversation", {"id": id}) | ("conversation" | "request_id", id):
                yield Reference(str(id), name, "free")
            case "input" | "items", [*items]:
                yield from filter(None, (_reference_in(item, name) for item in items))


def _reference_in(item: Any, param: str) -> Reference | None:
    if type(item) is not dict or not item.get("id"):
        return None
    kind = item.get("type")
    if kind == "item_reference" or (kind is None and "role" not in item):
        return Reference(str(item["id"]), param, "own")
    # OpenAI fills these in from its store.
    if kind in ("reasoning", "image_generation_call") and not item.get("encrypted_content"):
        return Reference(str(item["id"]), param, "loose")
    return None


def ids_in(request: dict[str, Any], json: Any) -> list[str]:
    """Those that a reply or an event shows to have been stored."""
    if request.get("store") is False and not (
        is_background(request) or request.get("conversation")
    ):
        return []
    if not isinstance(json, dict) or ("type" in json and not json.keys() & {"response", "item"}):
        return []
    whole = json["response"] if isinstance(json.get("response"), dict) else json
    items = whole.get("output") or whole.get("data")
    named = [whole, json.get("item"), *(items if isinstance(items, list) else ())]
    ids = [each.get("id") for each in named if isinstance(each, dict)]
    return [id for id in ids if id and isinstance(id, str)]


def not_found(reference: Reference) -> Reject:
    """The same for another key's id as for one that never was."""
    message = (
        f"Nothing with the id {reference.id[:100]!r} is stored for this key. "
        "Unless `redis` is set, the proxy forgets whose each id is when it restarts."
    )
    is_previous = reference.param == "previous_response_id"
    code = "previous_response_not_found" if is_previous else "not_found"
    return Reject(message, 404, reference.param, code)


def response_in(json: Any) -> dict[str, Any] | None:
    """The Responses object in a whole reply or an event."""
    if not isinstance(json, dict):
        return None
    response = json.get("response") if "type" in json else json
    return response if isinstance(response, dict) and "status" in response else None


def is_running(response: dict[str, Any]) -> bool:
    return response["status"] in ("queued", "in_progress")


def is_background(request: dict[str, Any]) -> bool:
    return bool(request.get("background"))
