"""The recent exchanges of all serving processes, within limits. It works only when it is asked."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Protocol

from tokenweir.debug.inspector import recorder
from tokenweir.debug.inspector.background import in_background
from tokenweir.debug.inspector.entry import Entry
from tokenweir.debug.inspector.notices import MOST_NOTICES, Notice
from tokenweir.debug.inspector.recorder import Outgoing, Report, Setup
from tokenweir.debug.tracing.recording import Recording
from tokenweir.hub.lease import Lease
from tokenweir.util.errors import Failure

log = logging.getLogger("tokenweir")
#: How long the page is kept waiting for a worker, and again for a backlog to be read.
PATIENCE = 0.7
#: After this long without an answer, a worker is shown as not answering.
SILENCE = 2.0


class Source(Protocol):
    """A `Recorder`, here or in a worker."""

    async def collect(self, known: set[str]) -> Report: ...
    async def send(self, outgoing: Outgoing) -> Lease: ...
    async def sent(self, id: str) -> None: ...


class History:
    def __init__(self, sources: Callable[[], list[Source]]) -> None:
        self._sources = sources
        self.entries: dict[str, Entry] = {}
        self.setups: dict[Source, Setup] = {}
        self.skipped = 0
        self.notices: collections.deque[Notice] = collections.deque(maxlen=MOST_NOTICES)
        self.last_reload: Notice | None = None
        #: A task is never given up, since what a slow worker hands over would be lost.
        self._collecting: dict[Source, asyncio.Task[None]] = {}
        self._asked_at: dict[Source, float] = {}
        self._reading: asyncio.Task[None] | None = None

    @property
    def silent(self) -> list[Source]:
        long_ago = time.monotonic() - SILENCE
        return [source for source, asked_at in self._asked_at.items() if asked_at < long_ago]

    def answering(self) -> list[Source]:
        """Those that owe no answer come first."""
        sources = (source for source in self._sources() if source not in self.silent)
        return sorted(sources, key=lambda source: source in self._asked_at)

    def newest_first(self) -> list[Entry]:
        return [self.entries[id] for id in sorted(self.entries, reverse=True)]

    async def refresh(self, wanted: str | None = None, wants_all: bool = False) -> None:
        """Of running exchanges, only the summaries are fetched anew, but for those wanted."""
        sources = self._sources()
        for gone in self._collecting.keys() - sources:
            self._lose(gone)
        for source in sources:
            if source not in self._collecting or self._collecting[source].done():
                known = set() if wants_all else self._known(source) - {wanted}
                self._collecting[source] = asyncio.create_task(self._collect(source, known))
        if awaited := [self._collecting[source] for source in self.answering()]:
            await asyncio.wait(awaited, timeout=PATIENCE)
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        await asyncio.wait([self._reading], timeout=PATIENCE)

    def note(self, notices: list[Notice]) -> None:
        self.notices += notices
        self.last_reload = next((n for n in reversed(notices) if n.reload), self.last_reload)

    def clear(self) -> None:
        self.entries = {id: e for id, e in self.entries.items() if e.is_running}
        self.skipped = 0
        self.notices.clear()

    async def close(self) -> None:
        for task in (tasks := [*self._collecting.values(), *filter(None, [self._reading])]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _running(self, source: Source) -> list[Entry]:
        return [e for e in self.entries.values() if e.source is source and e.is_running]

    def _known(self, source: Source) -> set[str]:
        """Those that have come as far as a backend, and so whose request will hardly change."""
        return {e.id for e in self._running(source) if e.is_read and e.recording.summary.attempts}

    async def _collect(self, source: Source, known: set[str]) -> None:
        has_more = True
        with contextlib.suppress(Failure):  # The worker has ended, which the next refresh sees.
            while has_more:
                self._asked_at[source] = time.monotonic()
                try:
                    report = await source.collect(known)
                finally:
                    del self._asked_at[source]
                self._take(source, report)
                has_more = report.has_more
                known = {each.id for each in self._running(source)}
                await asyncio.sleep(0)

    def _take(self, source: Source, report: Report) -> None:
        self.setups[source] = report.setup
        self.skipped += report.skipped
        self.note(report.notices)
        if report.has_gap:
            # Older ones would make the list look complete, and pass for a conversation's last turn.
            kept = (e for e in self.entries.values() if e.source is not source or e.is_running)
            self.entries = {entry.id: entry for entry in kept}
        reported = set()
        for each in (*report.ended, *report.running):
            id = each.summary.id if isinstance(each, Recording) else each.id
            reported.add(id)
            if isinstance(each, Recording):
                entry = self.entries.setdefault(id, Entry(each, source))
                entry.recording, entry.is_read = each, False
            elif id in self.entries:
                self.entries[id].recording.summary = each
        for entry in () if report.has_more else self._running(source):
            if entry.id not in reported:
                del self.entries[
                    entry.id
                ]  # It ended, and made way for others, while no one looked.
        self._trim()

    def _lose(self, source: Source) -> None:
        self._collecting.pop(source).cancel()
        self.setups.pop(source, None)
        for entry in self._running(source):
            recording = entry.recording
            recording.summary.outcome = recording.summary.outcome or "lost"
            recording.is_final, entry.is_read = True, False

    def _trim(self) -> None:
        ended = [entry for entry in self.newest_first() if not entry.is_running]
        size = sum(entry.size for entry in ended)
        while len(ended) > 1 and (len(ended) > recorder.MOST_KEPT or size > recorder.MOST_BYTES):
            size -= self.entries.pop(ended.pop().id).size

    async def _read(self) -> None:
        """Oldest first, as each is compared with those before it."""
        entries = self.newest_first()
        while entries:
            entry = entries.pop()
            if entry.is_read or entry.id not in self.entries:
                continue
            earlier = [each for each in self.newest_first() if each.id < entry.id]
            # A newer recording may come while this one is read, and will then be read in its turn.
            entry.is_read, recording = True, entry.recording
            try:
                await in_background(entry.read, recording, earlier)
            except Exception:
                log.exception("The inspector could not read request %s", entry.id)
        self._trim()
