"""How models write calls and reasoning, as data for both the reader and the grammar.

Each string is a layout. In it a space stands for any short run of blanks or none, `$name` for
the tool's name, `$key` for a parameter's, and `$id` for an id that the model makes up.
"""

import enum
import functools
import re
from dataclasses import dataclass


class Slot(enum.Enum):
    GAP = " "
    NAME = "$name"
    KEY = "$key"
    ID = "$id"


Pieces = tuple[str | Slot, ...]


@functools.cache
def pieces(layout: str) -> Pieces:
    slots = {slot.value: slot for slot in Slot}
    parts = re.split(r"( |\$name|\$key|\$id)", re.sub(" +", " ", layout))
    return tuple(slots.get(part, part) for part in parts if part)


def marker(layout: str) -> str:
    """The first text of a layout, by which it is found in the midst of prose."""
    return next(piece for piece in pieces(layout) if isinstance(piece, str))


@dataclass(frozen=True)
class Tags:
    """Arguments written one by one, with strings bare and other values as JSON."""

    head: str
    close: str
    padding: str = ""  # On both sides of a value, and not part of it.


@dataclass(frozen=True)
class CallFormat:
    """`before`, then a head, the arguments and a tail for each call, then `after`."""

    name: str
    heads: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    before: str = ""
    between: str | None = " "  # None if a reply holds one call at most.
    after: str = ""
    tags: Tags | None = None  # None if the arguments are one JSON object.
    stands_alone: bool = False  # A call takes the place of the answer, and cannot follow it.
    has_short_ids: bool = False

    @property
    def openings(self) -> list[str]:
        return [self.before + head for head in self.heads]

    @property
    def layouts(self) -> list[str]:
        tags = [self.tags.head, self.tags.close] if self.tags else []
        return [*self.openings, *self.tails, self.between or "", self.after, *tags]


@dataclass(frozen=True)
class Span:
    open: str
    close: str


@dataclass(frozen=True)
class ProseFormat:
    """What surrounds a reply's reasoning and its answer."""

    name: str = ""
    sign: str = ""  # A template that holds or renders this text has this format.
    thought: Span | None = None
    gap: str = ""  # The exact text between the thought and a constrained answer.
    aside: Span | None = None  # Words for the user, ahead of a call that stands alone.
    answer_opens: tuple[str, ...] = ()
    answer_close: str = ""

    @property
    def layouts(self) -> list[str]:
        spans = [span for span in (self.thought, self.aside) if span]
        ends = [end for span in spans for end in (span.open, span.close)]
        return [*ends, *self.answer_opens, *filter(None, [self.answer_close])]


_JSON = '{ "name": "$name", "arguments": '
_LLAMA = '"name": "$name", "parameters": '
_LLAMA_HEADS = ("{ " + _LLAMA, '{ "type": "function", ' + _LLAMA)
_RECIPIENT = " to=functions.$name "
_HARMONY_HEADS = (
    "<|channel|>commentary" + _RECIPIENT,
    "<|channel|>analysis" + _RECIPIENT,
    _RECIPIENT + "<|channel|>commentary ",
)
_HARMONY_TYPES = ("<|constrain|> json", "json", "")
_NEXT_MESSAGE = "<|end|> <|start|>assistant"

# For a model whose template has none of the formats below. The prompt explains it.
GENERIC = CallFormat("generic", ("<tool_call> " + _JSON,), (" } </tool_call>",))

CALL_FORMATS = (
    CallFormat("hermes", GENERIC.heads, GENERIC.tails),
    CallFormat(
        "qwen-xml",
        # Qwen3-Coder at times leaves the outer tag out.
        ("<tool_call> <function=$name>", "<function=$name>"),
        (" </function> </tool_call>",),
        tags=Tags(" <parameter=$key>", "</parameter>", padding="\n"),
    ),
    CallFormat(
        "llama-3",
        (*_LLAMA_HEADS, *("<|python_tag|> " + head for head in _LLAMA_HEADS)),
        (" }",),
        between=None,
        stands_alone=True,
    ),
    CallFormat(
        "mistral",
        ("[TOOL_CALLS]$name[ARGS]", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]"),
        has_short_ids=True,
    ),
    CallFormat(
        "mistral-nemo",
        (_JSON,),
        (" }", ', "id": "$id" }'),
        before="[TOOL_CALLS] [ ",
        between=", ",
        after=" ]",
        has_short_ids=True,
    ),
    CallFormat(
        "gpt-oss",
        tuple(f"{head}{kind}<|message|>" for head in _HARMONY_HEADS for kind in _HARMONY_TYPES),
        between=None,
        stands_alone=True,
    ),
    CallFormat(
        "glm",
        ("<tool_call>$name",),
        (" </tool_call>",),
        tags=Tags(" <arg_key>$key</arg_key> <arg_value>", "</arg_value>"),
    ),
    CallFormat(
        "seed",
        ("<seed:tool_call> <function=$name>",),
        (" </function> </seed:tool_call>",),
        tags=Tags(" <parameter=$key>", "</parameter>"),
    ),
    CallFormat(
        "minimax-m2",
        ('<invoke name="$name">',),
        (" </invoke>",),
        before="<minimax:tool_call> ",
        after=" </minimax:tool_call>",
        tags=Tags(' <parameter name="$key">', "</parameter>"),
    ),
    CallFormat(
        "nemotron",
        (_JSON,),
        (" }",),
        before="<TOOLCALL> [ ",
        between=", ",
        after=" ] </TOOLCALL>",
    ),
    CallFormat("functionary", ("<function=$name>",), ("</function>",)),
)


def _thinks_between(open: str, close: str, gap: str = "") -> ProseFormat:
    return ProseFormat(open, close, Span(open, close), gap)


PROSE_FORMATS = (
    ProseFormat(
        "channels",
        sign="<|channel|>final",
        thought=Span("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
        aside=Span("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
        answer_opens=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|> json<|message|>",
        ),
    ),
    *(
        ProseFormat(
            "<|START_THINKING|>",
            sign=f"<|START_{answer}|>",
            thought=Span("<|START_THINKING|>", "<|END_THINKING|>"),
            answer_opens=(f"<|START_{answer}|>",),
            answer_close=f"<|END_{answer}|>",
        )
        for answer in ("RESPONSE", "TEXT")
    ),
    _thinks_between("[THINK]", "[/THINK]"),
    _thinks_between("<|channel>thought", "<channel|>"),
    _thinks_between("<seed:think>", "</seed:think>"),
    _thinks_between("<mm:think>", "</mm:think>"),
    _thinks_between("<ifm|think>", "</ifm|think>"),
    _thinks_between("<think:opensource>", "</think:opensource>"),
    _thinks_between("<think>", "</think>", gap="\n\n"),
)
