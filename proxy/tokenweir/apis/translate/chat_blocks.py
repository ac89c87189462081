"""The blocks that a chat reply is read into, and the opaque state that travels with them."""

import base64
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tokenweir.apis.translate.base import Json
from tokenweir.util import jsonio

Kind = Literal["text", "reasoning", "refusal", "call"]
#: Begins each packed state, which tells it from a hosted API's signature or encrypted content.
STATE_PREFIX = "tokenweir."
_STATE_OF_MESSAGE = ("reasoning_details", "extra_content")


@dataclass(slots=True, eq=False)
class Block:
    kind: Kind
    #: Its place in the reply, once it is open.
    index: int = -1
    #: Of its text, or of a call's arguments.
    pieces: list[str] = field(default_factory=list)
    #: Of a call: the name as the chat server knows it, the id for the client, and the server's.
    name: str = ""
    id: str = ""
    server_id: str = ""
    #: Of reasoning, once it closes: what the server wants back next turn. See `pack_state`.
    state: Json = field(default_factory=dict)
    #: Whether the reply stopped in the middle of it.
    is_cut: bool = False
    is_closed: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def is_whole_json(self) -> bool:
        if not self.pieces or self.pieces[-1].rstrip()[-1:] not in ("}", ""):
            return False  # Most fragments end here, without a pass over all that came before.
        return not self._json_error()

    def is_cut_json(self) -> bool:
        return "truncated" in self._json_error()

    def _json_error(self) -> str:
        try:
            msgspec.json.decode(self.text.encode(errors="replace"), type=msgspec.Raw)
        except (ValueError, RecursionError) as error:
            return str(error)
        return ""


def pack_state(state: Json) -> str:
    """For a field that clients send back unread, such as a signature."""
    return STATE_PREFIX + base64.b64encode(jsonio.dumps(state)).decode()


def unpack_state(packed: Any) -> Json | None:
    """None for anything that `pack_state` did not make."""
    if type(packed) is not str or not packed.startswith(STATE_PREFIX):
        return None
    try:
        state = jsonio.loads(base64.b64decode(packed[len(STATE_PREFIX) :]))
    except (ValueError, RecursionError):
        return None
    return state if type(state) is dict else None


def restore_state(message: Json, state: Json) -> None:
    """Put a block's state back on the assistant's chat message, once that has all its calls."""
    for name in _STATE_OF_MESSAGE:
        if value := state.get(name):
            earlier = message.get(name)
            message[name] = earlier + value if type(earlier) is type(value) is list else value
    if type(of_calls := state.get("calls")) is dict:
        for call in message.get("tool_calls", ()):
            if extra := of_calls.get(call["id"]):
                call["extra_content"] = extra


def add_detail(details: list[Json], detail: Json) -> None:
    """Add an entry of `reasoning_details`, whose texts are streamed in fragments."""
    last = details[-1] if details else {}
    name = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(detail.get("type")))
    is_same = all(last.get(each) == detail.get(each) for each in ("type", "index"))
    if name is None or not is_same or last.get("signature"):
        details.append(dict(detail))
        return
    text = f"{last.get(name) or ''}{detail.get(name) or ''}"
    last.update({key: value for key, value in detail.items() if value}, **{name: text})
