"""The responses and conversations that a server has stored, and the ids that name them."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from tokenweir.apis.base import Json
from tokenweir.apis.other import Other
from tokenweir.apis.responses import Responses
from tokenweir.apis.texts import Text
from tokenweir.net.event import Event
from tokenweir.util.errors import Reject

#: With one of these, a Responses request continues turns that it does not hold itself.
HISTORY_FIELDS = ("previous_response_id", "conversation")


class Stored(Other):
    def __init__(self, path: str, replies_in_json: bool, is_rewritten: bool) -> None:
        super().__init__(path)
        self.replies_in_json = replies_in_json
        self._is_rewritten = is_rewritten

    def generated_texts(self, json: Any) -> tuple[list[Json], list[Text]]:
        return ([], []) if self._is_rewritten else super().generated_texts(json)

    def error_event(self, error: Reject, last_sent: bytes) -> Event:
        # A stored response can be fetched as a stream too.
        return Responses(self.path).error_event(error, last_sent)


class Reference(NamedTuple):
    #: Ids of different kinds are kept apart, so that naming one as another gains nothing.
    kind: Literal["response", "conversation", "item"]
    id: str
    param: str | None = None
    #: `own`: the key must have made it. `free`: or else no key has, as it may be made elsewhere.
    #: `loose`: as `free`, but using it does not make it the key's, and any replica will do.
    rule: Literal["own", "free", "loose"] = "own"

    @property
    def name(self) -> str:
        return f"{self.kind} {self.id}"


def references(path: str, stored_id: str | None, body: dict[str, Any]) -> Iterator[Reference]:
    if stored_id is not None:
        if "/conversations" in path.lower().partition(stored_id.lower())[0]:
            yield Reference("conversation", stored_id, None, "free")
        else:
            yield Reference("response", stored_id)
    for name, value in body.items():
        # Servers written in Go read JSON's keys in any case.
        match name.lower(), value:
            case _, None | "":
                pass
            case "previous_response_id", id:
                yield Reference("response", str(id), name)
            case ("conversation", {"id": id}) | ("conversation", id):
                yield Reference("conversation", str(id), name, "free")
            case "request_id", id:  # On vLLM and SGLang, it chooses the response's id.
                yield Reference("response", str(id), name, "loose")
            case "input" | "items", [*items]:
                yield from filter(None, (_reference_in(item, name) for item in items))


def _reference_in(item: Any, param: str) -> Reference | None:
    if type(item) is not dict or not item.get("id"):
        return None
    kind = item.get("type")
    if kind == "item_reference" or (kind is None and "role" not in item):
        return Reference("item", str(item["id"]), param)
    # OpenAI fills these in from its store.
    is_whole = item.get("encrypted_content") or item.get("content") or item.get("result")
    if kind in ("reasoning", "image_generation_call") and not is_whole:
        return Reference("item", str(item["id"]), param, "loose")
    return None


def made_in(request: dict[str, Any], json: Any) -> list[Reference]:
    """What a reply or an event shows the server to have made and stored."""
    is_kept = is_background(request) or request.get("conversation")
    if not isinstance(json, dict) or (request.get("store") is False and not is_kept):
        return []
    whole = json.get("response") if "type" in json else json
    whole = whole if isinstance(whole, dict) else {}
    if whole.get("object") == "conversation":
        return [Reference("conversation", str(whole.get("id")))]
    if whole.get("object") not in (None, "response"):
        return []  # A list or a compaction repeats ids that the client chose.
    output = whole["output"] if isinstance(whole.get("output"), list) else []
    made = [Reference("response", id) for id in _ids_of([whole])]
    if items := _ids_of([json.get("item"), *output]):
        given = set(_ids_of(request["input"])) if isinstance(request.get("input"), list) else ()
        made += [Reference("item", id) for id in items if id not in given]
    return made


def _ids_of(objects: list[Any]) -> list[str]:
    ids = (each.get("id") for each in objects if isinstance(each, dict))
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
