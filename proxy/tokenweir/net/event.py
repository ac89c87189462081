"""One server-sent event."""

import re
from collections.abc import Iterable
from typing import Any, Self

from tokenweir.net.payload import UNPARSED, Payload
from tokenweir.util import jsonio
from tokenweir.util.errors import reports_error

_LINE_END = re.compile(rb"\r\n|\r|\n")
# Each frame of the Responses and Messages APIs.
_TYPED_FRAME = re.compile(rb"event: ([\w.]+)\ndata: ([^\r\n]*)\n\n")
# As numbers, which are much quicker to find in bytes than one-byte strings are.
LF, CR = b"\n\r"
_DATA_LINE: bytes = b"data: %b\n\n"
_new = object.__new__


class Event(Payload):
    """An event of a stream. One that no plugin changed is sent on byte for byte."""

    # Every token reads these, and a slot is much quicker to read than a default on the class.
    __slots__ = ("_bytes", "_continues", "_is_one_line", "_lent")
    #: True while it is a lone `data: ` line, as it was read. That needs no `_frame`.
    _is_one_line: bool
    _continues: int | None
    _event: str | None = None
    _id: str | None = None
    _comments: list[str] | None = None
    _frame: bytes | None = None
    _fields_as_read: tuple[str | None, str | None, list[str]] = (None, None, [])
    _other_lines: tuple[bytes, ...] = ()

    def __init__(
        self,
        data: str | None = None,
        *,
        json: Any = None,
        event: str | None = None,
        id: str | None = None,
        comments: Iterable[str] = (),
    ) -> None:
        self._bytes = self._continues = None
        self._is_one_line = self._lent = False
        if json is not None:
            self._bytes = jsonio.dumps(json)
            self.json = json
        elif data is not None:
            self.data = data
        self._event = event
        self._id = id
        self._comments = [comments] if isinstance(comments, str) else list(comments)

    @property
    def continues(self) -> int | None:
        """The index of the choice that this chunk adds text to, if it is known to do no more.

        It needs no parsing, and is None once a plugin has had `json` in its hands.
        """
        return None if self._lent else self._continues

    @property
    def event(self) -> str | None:
        return self._event

    @event.setter
    def event(self, name: str | None) -> None:
        self._leave_one_line()
        self._event = name

    @property
    def id(self) -> str | None:
        return self._id

    @id.setter
    def id(self, id: str | None) -> None:
        self._leave_one_line()
        self._id = id

    @property
    def comments(self) -> list[str]:
        if self._comments is None:
            self.comments = []
        return self._comments  # type: ignore[return-value]

    @comments.setter
    def comments(self, comments: list[str]) -> None:
        self._leave_one_line()
        self._comments = comments

    def _leave_one_line(self) -> None:
        if self._is_one_line:
            self._is_one_line, self._frame = False, _DATA_LINE % self._bytes

    @property
    def data(self) -> str | None:
        """The text of the `data:` lines; None when there are none, as in a comment."""
        data = self._current_bytes()
        return None if data is None else data.decode(errors="replace")

    @data.setter
    def data(self, text: str | None) -> None:
        self._bytes = None if text is None else text.encode(errors="backslashreplace")
        self._json = UNPARSED
        self._lent = self._is_one_line = False
        self._frame = self._continues = None

    @property
    def is_error(self) -> bool:
        """Whether this event reports an error, in any server's spelling."""
        if self._event == "error" or reports_error(self._peek()):
            return True
        others = self._other_lines
        return bool(others) and any(line.startswith(b"error:") for line in others)

    def __repr__(self) -> str:
        fields = {"data": self.data, "event": self.event, "id": self.id, "comments": self.comments}
        return f"Event({', '.join(f'{k}={v!r}' for k, v in fields.items() if v)})"

    def _replace_line(self, data: bytes, still_continues: bool) -> None:
        """Other ASCII text in a lone `data: ` line, which then stays quick to write."""
        self._bytes, self._json = data, UNPARSED
        if not still_continues:
            self._continues = None

    @classmethod
    def _from_line(cls, data: bytes, continues: int | None = None) -> Self:
        """The usual frame, a lone `data: ` line, without the cost of the general case."""
        self = _new(cls)
        self._bytes, self._continues = data, continues
        self._is_one_line, self._lent = True, False
        return self

    @classmethod
    def _from_frame(cls, frame: bytes) -> Self:
        self = _new(cls)
        self._frame, self._continues = frame, None
        self._is_one_line = self._lent = False
        if typed := _TYPED_FRAME.fullmatch(frame):
            self._event, self._bytes = typed[1].decode(), typed[2]
            self._fields_as_read = (self._event, None, [])
            return self
        data, other = [], []
        # bytes.splitlines knows CR and LF alone, where str.splitlines would cut at U+2028.
        for line in frame.splitlines():
            name, colon, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            value = value.removeprefix(b" ")
            if name == b"data":
                data.append(value)
            elif name == b"event":
                self._event = value.decode(errors="replace")
            elif name == b"id":
                self._id = value.decode(errors="replace")
            elif name:
                other.append(line)
            elif colon:
                self.comments.append(value.decode(errors="replace"))
        self._bytes = b"\n".join(data) if data else None
        self._other_lines = tuple(other)
        self._fields_as_read = (self.event, self.id, self.comments.copy())
        return self

    def _encode(self, after_id: bool = False) -> bytes:
        data = self._current_bytes() if self._lent else self._bytes
        if data is self._bytes:
            if self._is_one_line:
                return _DATA_LINE % data
            if (
                self._frame
                and (self._event, self._id, self._comments or []) == self._fields_as_read
            ):
                return self._frame
        frame = b"\n".join([*self._other_lines, b""]) if self._other_lines else b""
        for comment in self._comments or ():
            frame += comment_lines(comment)
        if self._event is not None:
            frame += _field(b"event: ", _LINE_END.sub(b" ", self._event.encode()))
        if self._id is not None:
            frame += _field(b"id: ", _LINE_END.sub(b" ", self._id.encode()))
        if data is not None:
            if not data.isascii() and self._peek():
                data = _escape_unicode_line_ends(data)
            return frame + _field(b"data: ", data) + b"\n"
        # Once a stream has carried `id:`, openai-python takes a frame without data for an event
        # and fails on it. Left open, the comment becomes part of the next frame.
        return frame if after_id and self.event is None else frame + b"\n"


def comment_lines(text: str) -> bytes:
    if text.isascii() and "\n" not in text and "\r" not in text:
        return f": {text}\n".encode()
    return _field(b": ", text.encode("utf-8", "backslashreplace"))


def _field(prefix: bytes, value: bytes) -> bytes:
    if LF in value or CR in value:
        value = _LINE_END.sub(b"\n" + prefix, value)
    return prefix + value + b"\n"


def _escape_unicode_line_ends(json: bytes) -> bytes:
    """Clients built on httpx end a line at each of these characters."""
    return (
        json.replace(b"\xe2\x80\xa8", rb"\u2028")
        .replace(b"\xe2\x80\xa9", rb"\u2029")
        .replace(b"\xc2\x85", rb"\u0085")
    )
