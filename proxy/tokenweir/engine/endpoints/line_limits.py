"""Where an editor wants a completion to end: at the end of its block, or when time is up."""

import re
import time

_INDENT = re.compile(r"\n([ \t]*)(?=[^ \t])")


class LineLimits:
    def __init__(self, least_indent: int, seconds: float) -> None:
        """0 is no limit. The time counts from the first text, and ends only at a line break."""
        self._least_indent = least_indent
        self._seconds = seconds
        self._began: float | None = None
        #: The last line break and what has followed it, while that is only blanks.
        self._open_line = ""
        self.is_reached = False

    def take(self, text: str) -> str:
        """As much of the reply's next text as is within the limits."""
        self._began = self._began or time.monotonic()
        joined = self._open_line + text
        for line in _INDENT.finditer(joined):
            if len(line[1]) < self._least_indent:
                self.is_reached = True
                return joined[len(self._open_line) : line.end()]
        _, line_break, last = joined.rpartition("\n")
        self._open_line = "" if last.strip(" \t") or not line_break else line_break + last
        self.is_reached = "\n" in text and 0 < self._seconds < time.monotonic() - self._began
        return text
