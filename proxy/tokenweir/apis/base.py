"""What the core needs to know of an API. A module of this folder adds one by subclassing `Api`."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from tokenweir.apis import side_effects, stream_errors, texts, usage
from tokenweir.apis.deltas import Progress, Reading
from tokenweir.apis.translate.base import ChatServer, Translator
from tokenweir.apis.usage import Counts
from tokenweir.net.event import Event
from tokenweir.util.errors import Reject

Json = dict[str, Any]
#: Cuts a text into the pieces that it is sent in.
Split = Callable[[str], Iterable[str]]
#: A tool call's id, name and arguments.
Call = tuple[str, str, str]


def in_one_piece(text: str) -> list[str]:
    return [text]


class Api:
    """One for each path. It works on plain JSON, and keeps nothing of a request."""

    #: Its name in configs, metrics and `exchange.endpoint`.
    endpoint: str
    #: Without /v1, the usual one first.
    paths: tuple[str, ...] = ()
    #: Paths that are this API's only where they have no /v1.
    bare_paths: tuple[str, ...] = ()
    #: Whether it makes text, and so can stream.
    generates = False
    #: Whether a model works on it. Only those requests wait in queues.
    is_inference = True
    is_known = True
    lists_models = False
    #: Whether the body is JSON whatever its label says.
    takes_json = True
    #: Whether the body may be a form or a sound instead.
    takes_uploads = False
    #: Whether a server may keep the prompt in a prefix cache.
    caches_prompts = True
    #: Whether a reply that is not a stream is always read whole, for the plugins.
    replies_in_json = True
    #: Whether a stream reports its usage only when it is asked to.
    usage_is_optional = False
    #: By dialect, the bytes that show a chunk to have been written with its unset members as null.
    signs_of_nulls: Mapping[str | None, bytes] = {}
    #: A header that takes the backend's key, beside Authorization.
    key_header: str | None = None
    #: The members of a request that hold its prompt, and whose words they are.
    prompt_roles = texts.PROMPT_ROLES
    #: The members of a request that hold its messages and its system prompt, where it has them.
    turns_field = system_field = ""
    #: The fields that bound the output, the usual one first.
    limit_fields: tuple[str, ...] = ()
    #: A field that takes the usual one's place, and that OpenAI prefers.
    newer_limit_field: str | None = None
    #: The types of the events that complete a stream.
    last_events: tuple[str, ...] = ()
    terminator = b""
    #: Whether `recognises` takes in other shapes too, and so is asked last.
    is_catch_all = False

    def __init__(self, path: str) -> None:
        self.path = path

    # Requests.

    def is_repeatable(self, method: str, request: Json) -> bool:
        if self.takes_json:
            return not side_effects.has_side_effects(request)
        return method in ("GET", "HEAD")

    def may_cost_tokens(self, method: str) -> bool:
        return not self.lists_models

    def output_limits(self, request: Json) -> dict[str, float]:
        """The fields that are there, and one that every server reads even if it is not."""
        given = {name: request[name] for name in self.limit_fields if request.get(name) is not None}
        if self.limit_fields and (name := self._limit_that_all_read(given)):
            given.setdefault(name, None)
        return {
            name: value if isinstance(value, int | float) and value >= 0 else math.inf
            for name, value in given.items()
        }

    def _limit_that_all_read(self, given: Json) -> str | None:
        return None if self.newer_limit_field in given else self.limit_fields[0]

    def respell_limit(self, request: Json, dialect: str | None) -> None:
        """A limit that a plugin added, in the spelling that this server takes."""
        if dialect == "openai" and self.newer_limit_field and self.limit_fields[0] in request:
            # OpenAI's reasoning models take no other spelling.
            request.setdefault(self.newer_limit_field, request.pop(self.limit_fields[0]))

    @functools.cached_property
    def translator(self) -> type[Translator] | None:
        """What carries this API's requests to a server that speaks only chat."""
        return None

    def without_translated_parts(self, request: Json) -> Json:
        """For a server that speaks this API, and would refuse what an earlier translation made."""
        return request

    def api_of_prompt(self, request: Json) -> "Api":
        """The API in whose shape the request has its messages and tools."""
        return self

    def as_chat(self, request: Json, id: str) -> Json:
        """It may share parts with `request`."""
        if translator := self.translator:
            return translator(request, id).request(ChatServer(), is_lenient=True)
        found = texts.prompt_texts(request, self.prompt_roles)
        messages = [{"role": text.role, "content": text.value} for text in found]
        return {"model": request.get("model"), "messages": messages}

    def tool_as_chat(self, tool: Json) -> Json:
        return tool

    def tool_from_chat(self, tool: Json) -> Json:
        return tool

    # Reading replies and events. These need no path, since `shapes` picks them by the JSON alone.

    @staticmethod
    def recognises(json: Json) -> bool:
        """Whether an event has this API's shape."""
        return False

    @staticmethod
    def has_output(json: Json) -> bool:
        """Whether a reply or an event holds something generated."""
        kind = json.get("type")
        if isinstance(kind, str) and kind.endswith("delta"):
            return bool(json.get("delta"))
        return bool(json.get("content") or json.get("output"))

    @classmethod
    def follow(cls, event: Json, progress: Progress) -> tuple[int, Counts | None]:
        """Note an event. Returns an estimate of the tokens in it, and the counts it reports."""
        progress.has_opened = True
        progress.has_ended |= event.get("type") in cls.last_events
        if not cls.has_output(event):
            return 0, usage.read_counts(event)
        is_audio = str(event.get("type")).endswith("audio.delta")
        said = "" if is_audio else event.get("delta") or event.get("content")
        return usage.estimate_chunk(said), usage.read_counts(event)

    @classmethod
    def read_event(cls, json: Json) -> Reading:
        """What an event does to the reply's texts: it adds to them, ends them, or repeats them."""
        wholes = texts.reply_texts(json.get("response") or json.get("message"))
        return Reading(wholes=wholes, ended=[()] if json.get("type") in cls.last_events else [])

    @staticmethod
    def assemble(whole: Json, event: Json) -> None:
        """Add an event to the reply so far, with the help of `assembly`."""

    @staticmethod
    def finish_assembly(whole: Json) -> None:
        """Give what was joined the form of a whole reply."""

    def generated_texts(self, json: Any) -> tuple[list[Json], list[texts.Text]]:
        """The generated replies in a whole body, and their texts."""
        replies = texts.replies_in(json) if self.generates else []
        return replies, texts.reply_texts(replies)

    def is_server_error(self, event: Event) -> bool:
        """Whether an event reports the like of a 429 or 5xx, and no fault of the request."""
        return event.is_error and stream_errors.is_servers_fault(event)

    # Writing them.

    def text_reply(self, id: str, model: str, text: str, is_cut_off: bool = False) -> Json:
        """`is_cut_off` says that the text ran into the limit on output."""
        raise Reject(text)  # There is no shape for text, and the client should still read it.

    def usage(self, read: int, written: int) -> Json:
        """The members of a reply that give its counts of tokens."""
        return {"usage": {"input_tokens": read, "output_tokens": written}}

    def events(self, request: Json, reply: Json, split: Split = in_one_piece) -> list[Event]:
        """The events that a server would have sent in place of this whole reply."""
        return [Event(json=reply)]

    def as_stream(self, request: Json, reply: Json) -> bytes:
        return b"".join(each._encode() for each in self.events(request, reply)) + self.terminator

    def keepalive(self, last_sent: bytes) -> bytes | None:
        """An event that says nothing, for clients that take no comment for a sign of life."""
        return None

    def error(self, error: Reject, request_headers: Container[str]) -> Json:
        return error.json

    def error_event(self, error: Reject, last_sent: bytes) -> Event:
        """`last_sent` holds the last event that the client was given, if any."""
        json = self.error(error, ())
        return Event(json=json, event=json.get("type"))

    # For the mock backend and the test kit.

    def sample_request(self, prompt: str) -> Json:
        return {"input": prompt}

    def sample_reply(self, request: Json, backend: str) -> Json | None:
        """What a mock answers, if that is no text."""
        return None

    def add_to_reply(self, reply: Json, text: str, reasoning: str, calls: list[Call]) -> None:
        raise ValueError(f"a reply of {self.endpoint} has no reasoning or tool calls")

    def repeat_choice(self, reply: Json, times: int) -> int:
        """Returns how many choices the reply now has."""
        return 1
