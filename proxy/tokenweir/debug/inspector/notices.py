"""The log's recent warnings and reloads, which explain much that no single exchange does."""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenweir.debug.tracing.display import Display, Limits
from tokenweir.debug.tracing.masking import Masker

MOST_NOTICES = 100
_LIMITS = Limits(string=0, items=0, body=0, changes=0, trace=0)


class Notice(NamedTuple):
    #: As a Unix time.
    time: float
    level: str
    text: str
    #: "accepted" or "refused", if this is about a reload.
    reload: str | None


class Notices(logging.Handler):
    def __init__(self, masker: Callable[[], Masker]) -> None:
        super().__init__(logging.INFO)
        self._masker = masker
        self._kept: collections.deque[tuple[Notice, Masker]] = collections.deque(
            maxlen=MOST_NOTICES
        )

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        (log := logging.getLogger("tokenweir")).addHandler(self)
        try:
            yield
        finally:
            log.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Without its traceback, which may quote anything.
            text = record.getMessage()[:16_000]
            reload = getattr(record, "reload", None)
            self._kept.append(
                (Notice(record.created, record.levelname, text, reload), self._masker())
            )
        except Exception:
            self.handleError(record)

    def take(self) -> list[Notice]:
        """Those that have come since the last call, masked."""
        taken = [self._kept.popleft() for _ in range(len(self._kept))]
        return [
            notice._replace(text=Display(masker, _LIMITS).line(masker.url(notice.text)))
            for notice, masker in taken
        ]
