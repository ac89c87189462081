"""Keep, continue and serve the responses that the proxy made by translating to chat.

`key` is the name of the client's key, or empty if there are no keys.
"""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from tokenweir.apis.translate.base import Json
from tokenweir.apis.translate.responses import ResponsesTranslator
from tokenweir.apis.translate.responses.own_items import (
    HISTORY,
    as_listed,
    input_items,
    is_reference,
    item_id,
    locate_item,
)
from tokenweir.apis.translate.responses.own_items import is_own_id as is_own_id
from tokenweir.hub.hub import Hub
from tokenweir.hub.response_store import Turn
from tokenweir.util import jsonio
from tokenweir.util.errors import Reject

Query = Mapping[str, str]
#: Waits until there is memory for so many more bytes of JSON.
MakeRoom = Callable[[int], Awaitable[None]] | None
_MOST_REFERENCES = 10_000
# The rest of a response is stored apart from its items, under its id and this. It repeats the
# tools, which continuing a conversation would otherwise read once for each earlier turn.
_REST = "/rest"
_find_id = re.compile(r"/responses/([^/]+)(?:/([^/]+))?/?$", re.IGNORECASE).search


class Note(NamedTuple):
    """How a response came to be."""

    #: The name of its key, even if a plugin gave that.
    owner: str = ""
    #: As the client named it, which leads to the same route and plugins again.
    model: str | None = None
    #: Whether it was stored after the plugins had had it.
    is_rewritten: bool = False


async def notes_of(hub: Hub, redis: str | None, key: str, ids: list[str]) -> list[Note | None]:
    read = await hub.read_responses(key, ids, False, redis)
    return [Note(*jsonio.loads(turns[0].data)[2]) if turns else None for turns in read]


def named_in(body: Json) -> list[tuple[str, str | None]]:
    """The responses of ours that a request builds on, each with the field that names it."""
    places = (locate_item(item["id"]) for item in input_items(body) if _is_own_reference(item))
    named: dict[str, str | None] = {place[0]: "input" for place in places if place}
    if is_own_id(previous := body.get("previous_response_id")):
        named[str(previous)] = "previous_response_id"
    return list(named.items())


async def expand(
    hub: Hub, redis: str | None, key: str, body: Json, make_room: MakeRoom = None
) -> Json:
    """`body` with stored items in place of our own ids, or `body` itself if it has none."""
    if HISTORY in body:
        raise Reject(f"`{HISTORY}` is reserved for the proxy.", param=HISTORY)
    previous, items = body.get("previous_response_id"), input_items(body)
    references = [item["id"] for item in items if _is_own_reference(item)]
    if references:
        found = await _referenced_items(hub, redis, key, references, make_room)
        items = [found[item["id"]] if _is_own_reference(item) else item for item in items]
        body = body | {"input": items}
    if not is_own_id(previous):
        return body
    if body.get("input") is not None and type(body["input"]) not in (str, list):
        raise Reject("`input` must be a string or an array.", param="input")
    turns = await _conversation(hub, redis, key, str(previous), "previous_response_id", make_room)
    earlier = [item for _, given, made in turns for item in (*given, *made)]
    rest = {name: value for name, value in body.items() if name != "previous_response_id"}
    history = {"id": previous, "items": len(earlier), "digest": _digest(earlier)}
    return rest | {"input": earlier + items, HISTORY: history}


async def keep(
    hub: Hub, redis: str | None, key: str, translator: ResponsesTranslator, note: Note | None = None
) -> None:
    """Call it before the client gets the reply or the last event, and so can use the id."""
    body, response = translator.body, translator.response
    if response is None or body.get("store") is False:
        return
    parent, items, history = "", input_items(body), body.get(HISTORY)
    if translator.is_compaction and response["output"]:
        items = translator.retained_input()
    elif translator.is_compaction:
        items = [item for item in items if item.get("type") != "compaction_trigger"]
    # If a plugin has changed the earlier items, the stored ones cannot stand for them.
    elif history and _digest(items[: history["items"]]) == history["digest"]:
        parent, items = history["id"], items[history["items"] :]
    id, rest = response["id"], jsonio.dumps(response | {"output": []})
    turn = Turn(parent, jsonio.dumps([items, response["output"], [*(note or Note())]]))
    await asyncio.gather(
        hub.keep_response(key, id + _REST, Turn("", rest), redis),
        hub.keep_response(key, id, turn, redis),
    )


async def answer(
    hub: Hub, redis: str | None, key: str, method: str, path: str, query: Query
) -> tuple[int, Json]:
    """For /v1/responses/ID and the paths below it. An error is returned like any other reply."""
    found = _find_id(path)
    id, action = (found[1], (found[2] or "").lower()) if found else ("", "")
    try:
        if not is_own_id(id):
            raise not_found(id, None)
        match method, action:
            case "GET", "":
                return 200, await _retrieve(hub, redis, key, id, query)
            case "DELETE", "":
                return 200, await _delete(hub, redis, key, id)
            case "GET", "input_items":
                return 200, _page(await _conversation(hub, redis, key, id, None), query)
            case "POST", "cancel":
                await _retrieve(hub, redis, key, id, {})
                raise Reject("Only a background response can be cancelled, and this is not one.")
            case _, "" | "input_items" | "cancel":
                raise Reject(f"This path does not take {method}.", 405)
        raise Reject("A stored response has no such path.", 404, code="not_found")
    except Reject as reject:
        return reject.status, reject.json


async def _conversation(
    hub: Hub, redis: str | None, key: str, id: str, param: str | None, make_room: MakeRoom = None
) -> list[tuple[str, list[Json], list[Json]]]:
    """The id, input and output of each turn up to this one, oldest first."""
    (turns,) = await hub.read_responses(key, [id], True, redis)
    if not turns:
        raise not_found(id, param)
    if turns[-1].parent:
        raise not_found(turns[-1].parent, param, f"It is an earlier turn of {id!r}. ")
    if make_room:
        await make_room(sum(len(turn.data) for turn in turns))
    ids = [id, *(turn.parent for turn in turns[:-1])]
    items = (jsonio.loads(turn.data) for turn in turns)
    return [(id, given, made) for id, (given, made, _) in zip(ids, items, strict=True)][::-1]


async def _referenced_items(
    hub: Hub, redis: str | None, key: str, ids: list[str], make_room: MakeRoom
) -> Json:
    if len(ids) > _MOST_REFERENCES:
        message = f"A request may refer to at most {_MOST_REFERENCES:,} stored items."
        raise Reject(message, param="input")
    places = {id: locate_item(id) or ("", False, 0) for id in ids}
    # Otherwise a small request could expand to any size.
    if len(set(places.values())) < len(ids):
        raise Reject("`input` refers to the same item more than once.", param="input")
    responses = list({response for response, _, _ in places.values()})
    read = [*zip(responses, await hub.read_responses(key, responses, False, redis), strict=True)]
    if make_room:
        await make_room(sum(len(turns[0].data) for _, turns in read if turns))
    stored = {response: jsonio.loads(turns[0].data) for response, turns in read if turns}
    found = {}
    for id, (response, is_input, place) in places.items():
        items = stored[response][0 if is_input else 1] if response in stored else []
        if place >= len(items):
            raise not_found(id, "input")
        found[id] = items[place]
    return found


async def _retrieve(hub: Hub, redis: str | None, key: str, id: str, query: Query) -> Json:
    turn, rest = await hub.read_responses(key, [id, id + _REST], False, redis)
    if not (turn and rest):
        raise not_found(id, None)
    if query.get("stream", "").lower() == "true":
        raise Reject("Only a background response can be streamed again.", param="stream")
    return {**jsonio.loads(rest[0].data), "output": jsonio.loads(turn[0].data)[1]}


async def _delete(hub: Hub, redis: str | None, key: str, id: str) -> Json:
    if not any([await hub.delete_response(key, name, redis) for name in (id, id + _REST)]):
        raise not_found(id, None)
    return {"id": id, "object": "response", "deleted": True}


def _page(turns: list[tuple[str, list[Json], list[Json]]], query: Query) -> Json:
    limit, order = query.get("limit", "20"), query.get("order", "desc")
    if not re.fullmatch("100|[1-9][0-9]?", limit):
        raise Reject("`limit` must be between 1 and 100.", param="limit")
    if order not in ("asc", "desc"):
        raise Reject("`order` must be asc or desc.", param="order")
    items = []
    for id, given, made in turns:
        for place, item in enumerate(map(as_listed, given)):
            items.append(item | {"id": item.get("id") or item_id(id, item["type"], place, True)})
        items += [] if id == turns[-1][0] else made
    if order == "desc":
        items.reverse()
    if after := query.get("after"):
        # The last with that id, so that paging ends even if the client gave an id twice.
        places = [place for place, item in enumerate(items) if item["id"] == after]
        if not places:
            raise not_found(after, "after")
        items = items[places[-1] + 1 :]
    page = items[: int(limit)]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": len(items) > len(page),
    }


def _is_own_reference(item: Any) -> bool:
    return type(item) is dict and is_reference(item) and is_own_id(item.get("id"))


def _digest(items: list[Json]) -> str:
    return hashlib.sha256(jsonio.dumps(items)).hexdigest()


def not_found(id: str, param: str | None, detail: str = "") -> Reject:
    """The same for another key's id as for one that never was."""
    message = (
        f"Nothing with the id {id[:100]!r} is stored for this key. {detail}It may have been made "
        "with `store: false`, deleted, evicted, or lost in a restart without `redis`."
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return Reject(message, 404, param, code)
