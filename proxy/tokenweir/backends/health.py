"""Whether a replica should get requests, going by how it has lately done."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger("tokenweir")
_FIRST_EJECTION, _LONGEST_EJECTION = 1.0, 30.0
# One error status, or one slow answer to a check, may be no more than a busy moment.
_ERRORS_IN_A_ROW, _MISSED_CHECKS = 3, 2


class Health:
    """An ejected replica is tried last, never left out: it may be all there is."""

    def __init__(self, name: str) -> None:
        self._name = name
        #: Whether health checks run, which then have the last word on a server that was gone.
        self.is_checked = False
        #: Called at each check that finds the server hanging, for the requests that wait on it.
        self.on_hang: set[Callable[[], None]] = set()
        self._is_gone = False
        self._ejected_until = self._ejection = 0.0
        self._errors = self._missed_checks = 0

    @property
    def is_ejected(self) -> bool:
        if self._is_gone and self.is_checked:
            return True
        return self._ejection > 0 and time.monotonic() < self._ejected_until

    @property
    def is_up(self) -> bool:
        return not (self._is_gone or self.is_ejected)

    def note_success(self) -> None:
        if self._is_gone and self.is_checked:
            return
        if self._ejection:
            log.info("%s is serving again", self._name)
        self._is_gone, self._ejection, self._errors = False, 0.0, 0

    def note_error(self, reason: str) -> None:
        self._errors += 1
        if self._errors >= _ERRORS_IN_A_ROW:
            self.eject(reason)

    def note_gone(self, reason: str) -> None:
        self.eject(reason)
        self._is_gone = True

    def eject(self, reason: str) -> None:
        # The requests that fail together are one failure.
        if self.is_ejected:
            return
        if not self._ejection:
            log.warning("%s is failing: %s", self._name, reason)
        self._ejection = min(max(2 * self._ejection, _FIRST_EJECTION), _LONGEST_EJECTION)
        self._ejected_until = time.monotonic() + self._ejection

    def note_check(self, passed: bool, was_slow: bool) -> None:
        self._missed_checks = 0 if passed else self._missed_checks + 1
        if passed and self._is_gone:
            self._is_gone = False
            self.note_success()
        elif not passed and (not was_slow or self._missed_checks >= _MISSED_CHECKS):
            self.note_gone("it did not pass its health check")
            for tell in list(self.on_hang) if was_slow else ():
                tell()
