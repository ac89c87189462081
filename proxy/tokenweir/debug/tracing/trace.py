"""An exchange as it is shown. All its text is masked and of bounded length."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Verdict = Literal["answered", "refused", "failed"]
#: Stands where a plugin's name would, for what the core does.
CORE = "(proxy)"


@dataclass
class Change:
    """Each side is JSON text, or None where there was or is nothing."""

    path: str
    before: str | None
    after: str | None


@dataclass
class Message:
    #: The method and URL, or the status.
    line: str
    headers: list[tuple[str, str]]
    body: str = ""


@dataclass
class Step:
    who: str
    #: The hook's name, or a verb for the client, the core and the backend.
    what: str
    note: str = ""
    verdict: Verdict | None = None
    seconds: float | None = None
    changes: list[Change] = field(default_factory=list)
    has_more_changes: bool = False
    message: Message | None = None
    #: The id of the further request that a plugin began here.
    further: str | None = None


@dataclass
class Section:
    title: str
    steps: list[Step] = field(default_factory=list)


class Token(NamedTuple):
    """The text that one chunk added."""

    #: Since the request arrived.
    seconds: float
    #: Which text it adds to: `text`, `reasoning`, `arguments`, with a number after the first.
    part: str
    text: str


@dataclass
class Summary:
    id: str
    #: As a Unix time.
    started: float
    method: str
    path: str
    model: str | None = None
    #: The start of the user's last message.
    prompt: str = ""
    key: str | None = None
    backend: str | None = None
    #: The URL of the backend's server.
    replica: str | None = None
    attempts: int = 0
    #: None while it runs.
    outcome: str | None = None
    status: int | None = None
    seconds: float = 0
    ttft: float | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    estimated: bool = False
    #: For a further request, the id of the one that a plugin asked it for.
    parent: str | None = None
    #: That plugin's name, where the inspector knows it.
    asked_by: str | None = None


@dataclass
class Trace:
    summary: Summary
    sections: list[Section] = field(default_factory=list)
    #: A stream's text as it entered the chain, and as it left.
    tokens_in: list[Token] = field(default_factory=list)
    tokens_out: list[Token] = field(default_factory=list)
    has_more_tokens: bool = False
    #: The traces of its further requests, where they are shown together.
    further: list["Trace"] = field(default_factory=list)
