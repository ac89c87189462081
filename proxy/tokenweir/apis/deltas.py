"""What an API makes of a stream's events: pieces of text, and the progress of the reply."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenweir.apis.texts import Text

Json = dict[str, Any]
#: The members that tell a choice, block or item from the others, with their values.
Owner = tuple[tuple[str, Hashable], ...]
#: The member that counts the events of a stream, where they are counted.
SEQUENCE_NUMBER = "sequence_number"


class Piece(NamedTuple):
    text: Text
    owner: Owner
    #: Tells this text from its owner's others.
    name: Hashable
    is_json: bool
    #: Makes an event that adds nothing but the given text at the same place.
    carrier: Callable[[str], Json]


@dataclass(slots=True)
class Reading:
    pieces: list[Piece] = field(default_factory=list)
    #: Texts that the event holds in full, as the closing events of Responses do.
    wholes: list[Text] = field(default_factory=list)
    #: Owners that will say no more. An empty one stands for all.
    ended: list[Owner] = field(default_factory=list)
    #: Whether closing events will repeat the pieces in full.
    is_repeated: bool = False


class Progress:
    """How far a stream has come."""

    def __init__(self) -> None:
        self.has_ended = False
        #: Whether an event has come that a second stream's could not follow.
        self.has_opened = False
        #: By the index of each choice that has been seen.
        self.is_finished: dict[int, bool] = {}
        self.last_choice = 0
        #: The choices that have had output.
        self.flowing: set[int] = set()
        self.tokens_by_choice: dict[int, int] = {}
        #: For an API whose events each report a part of the usage.
        self.usage: Json = {}


@functools.lru_cache(maxsize=64)
def is_delta(event_name: str | None) -> bool:
    """Whether an event of Responses or Messages only adds to an item or block that is open."""
    return event_name == "content_block_delta" or str(event_name).endswith(".delta")


def by_index(json: Json) -> Owner:
    index = json.get("index")
    return (("index", index if isinstance(index, int) else 0),)


def only(json: Json, names: tuple[str, ...]) -> Json:
    return {name: json[name] for name in names if name in json}
