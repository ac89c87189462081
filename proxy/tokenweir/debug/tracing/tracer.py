"""Write the recording of one exchange, as its parts report to it."""

import json
import time
from collections.abc import Callable
from typing import Any

import msgspec

from tokenweir.core.exchange import Exchange
from tokenweir.core.reply import Reply
from tokenweir.debug.tracing.diff import add_changes, compare
from tokenweir.debug.tracing.display import Display, Limits
from tokenweir.debug.tracing.masking import Masker
from tokenweir.debug.tracing.recording import Note, Part, Recording, Snapshot, Version
from tokenweir.debug.tracing.trace import CORE, Summary
from tokenweir.net.headers import Headers, sendable
from tokenweir.plugin_host.chain import describe
from tokenweir.util import jsonio
from tokenweir.util.errors import Failure, Reject

#: Whether a recording may grow by so many bytes.
HasRoom = Callable[[Recording, int], bool]
_SHORTENED = Limits(string=20_000, items=400, body=256 * 1024, changes=100, trace=512 * 1024)
# Well beyond what is shown, so that a secret which this cuts in two is never shown.
_LONGEST_NOTE = 16_000
_pack = msgspec.msgpack.Encoder().encode_into
# Shared, since fresh memory for each look at a body would cost more than the look.
_scratch = bytearray()
_LARGEST_SCRATCH = 2**20


class Tracer:
    def __init__(
        self, exchange: Exchange, path: str, sent: Headers, masker: Masker, has_room: HasRoom
    ) -> None:
        self.exchange = exchange
        summary = Summary(exchange.id, time.time(), exchange.method, exchange.path)
        summary.parent = exchange.parent.id if exchange.parent else None
        self.recording = Recording(summary, masker, path, Snapshot(sent, b""), "none")
        #: The request or reply as the last step left it.
        self.state = Snapshot(sendable(exchange.headers.copy()), b"{}")
        self._has_room = has_room
        self._kept: dict[int, bytes] = {}
        #: The body as MessagePack, when it was last encoded.
        self._packed = b""
        self._encoded = b"{}"

    @property
    def notes(self) -> list[Note]:
        """Those of the present part."""
        return self.recording.parts[-1].notes

    def begin(self, title: str) -> None:
        self.recording.parts.append(Part(title, []))

    def add(self, who: str, what: str, note: str = "") -> Note:
        self.notes.append(added := Note(who, what, note[:_LONGEST_NOTE]))
        return added

    def request(self, encoded: bytes | None = None) -> Snapshot:
        """The request as it is now. `encoded` is its body, if that is at hand."""
        body, packed = self.exchange.body, _scratch
        try:
            # It escapes nothing, so it tells five times as quickly as JSON that nothing changed.
            _pack(body, packed)
        except (TypeError, ValueError, OverflowError, RecursionError):
            packed.clear()
        if encoded or not packed or packed != self._packed:
            self._packed, self._encoded = bytes(packed), encoded or _encoded(body)
        if len(packed) > _LARGEST_SCRATCH:
            packed.clear()
        return Snapshot(sendable(self.exchange.headers.copy()), self._encoded)

    def keep(self, body: bytes) -> bytes:
        """The body, or a shortened and masked form of it if there is no room."""
        if self._fits(body):
            return body
        self.recording.is_shortened = True
        short = self._display().body(body).encode(errors="replace")
        self.recording.size += len(short)
        return short

    def attach(self, note: Note, line: str, content: Snapshot) -> bytes:
        """Give a step a request or a reply to show. Returns what is kept of its body."""
        note.message = line, content._replace(body=(kept := self.keep(content.body)))
        return kept

    def credit(self, note: Note, state: Snapshot) -> None:
        """Put down to this step whatever has changed since the last one."""
        before, self.state = self.state, state
        if before == state:
            return
        if before.body == state.body:
            note.edit = before._replace(body=b""), state._replace(body=b"")
        elif self._fits(before.body) and self._fits(state.body):
            note.edit = before, state
            if state.status is None:
                self.note_version(note.who, self.exchange.endpoint, state.body)
        else:
            self.recording.is_shortened, display = True, self._display()
            add_changes(note, compare(before, state, display), display)
            self.recording.size += display.spent

    def note_version(self, who: str, endpoint: str, body: bytes) -> None:
        self.recording.versions.append(Version(who, endpoint, body))

    def credit_reply_headers(self, note: Note, before: Headers) -> None:
        """`before` is a copy of `exchange.response_headers` from before the step."""
        if (after := self.exchange.response_headers) != before:
            note.reply_headers = sendable(before), sendable(after.copy())

    def credit_core(self, what: str, state: Snapshot) -> None:
        """The core gets a step only if it changed something."""
        if state != self.state:
            self.credit(note := self.add(CORE, what), state)
            note.is_optional = True

    def fault(self, note: Note, error: BaseException) -> None:
        if isinstance(error, Reject):
            note.verdict = "failed" if isinstance(error, Failure) else "refused"
            said = f"{error.status} {error.message}"
        else:
            note.verdict, said = "failed", describe(error)
        note.note = said[:_LONGEST_NOTE]

    def summary(self) -> Summary:
        exchange, stats, summary = self.exchange, self.exchange.stats, self.recording.summary
        summary.key = None if exchange.key_name is None else str(exchange.key_name)
        summary.backend = exchange.backend.name if exchange.backend else None
        summary.replica = exchange.backend.url if exchange.backend else None
        summary.outcome, summary.status = exchange.outcome, exchange.status
        summary.seconds, summary.ttft = stats.duration, stats.ttft
        summary.input_tokens, summary.cached_tokens = stats.input_tokens, stats.cached_tokens
        summary.output_tokens, summary.estimated = stats.output_tokens, stats.estimated
        return summary

    def _fits(self, body: bytes) -> bool:
        if id(body) not in self._kept:
            if not self._has_room(self.recording, len(body)):
                return False
            self._kept[id(body)] = body
            self.recording.size += len(body)
        return True

    def _display(self) -> Display:
        return Display(self.recording.learnt_masker(), _SHORTENED)


def snapshot_of(reply: Reply) -> Snapshot:
    try:
        body = reply._current_bytes() or b""
    except (TypeError, RecursionError):
        body = _encoded(reply._peek())
    return Snapshot(sendable(Headers(reply.headers)), body, reply.status)


def _encoded(value: Any) -> bytes:
    """A plugin may leave something there that is not JSON, and a later one may take it out."""
    try:
        return jsonio.dumps(value)
    except (TypeError, RecursionError):
        try:
            return json.dumps(value, default=repr, skipkeys=True).encode()
        except (ValueError, RecursionError):
            return b'"a value that holds itself"'
