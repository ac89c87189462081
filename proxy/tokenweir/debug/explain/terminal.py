"""A trace as text for a terminal."""

from collections.abc import Iterator

from tokenweir.debug.explain.dry_run import NOT_SENT
from tokenweir.debug.tracing.display import escape_controls
from tokenweir.debug.tracing.trace import Change, Message, Step, Summary, Trace

_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "31", "32", "33"
_WIDEST_NAME = 24
_ONE_LINE = 76
_INDENT = " " * 6


class Printer:
    def __init__(self, has_colour: bool, is_full: bool) -> None:
        self._has_colour = has_colour
        self._is_full = is_full

    def lines(self, trace: Trace) -> Iterator[str]:
        steps = [step for section in trace.sections for step in section.steps]
        width = min(max(len(step.who) for step in steps), _WIDEST_NAME)
        is_fallback = False
        for section in trace.sections:
            reason = " (only if the one before fails)" if is_fallback else ""
            yield self._paint(section.title, _BOLD) + self._paint(reason, _DIM)
            for step in section.steps:
                yield from self._step(step, width)
                for further in trace.further:
                    if further.summary.id == step.further:
                        yield from (f"{_INDENT}| {line}".rstrip() for line in self.lines(further))
                is_fallback |= step.what == "would get"
            yield ""
        yield self._paint(_ending(trace.summary), _BOLD)

    def _step(self, step: Step, width: int) -> Iterator[str]:
        is_hook, message = step.what.startswith("on_"), step.message
        said = [message.line if message else "", step.note]
        if is_hook and step.verdict:
            said = [f"{step.verdict}: {step.note}"]
        colour = {None: "", "answered": _YELLOW}.get(step.verdict, _RED)
        text = self._paint("; ".join(filter(None, said)), colour)
        if is_hook and not (text or step.changes):
            text = self._paint("no change", _DIM)
        taken = "" if step.seconds is None else _milliseconds(step.seconds)
        doing = self._paint(f"{step.what:<11} {taken:>9}", _DIM)
        yield f"  {self._paint(step.who.ljust(width))}  {doing}  {text}".rstrip()
        for change in step.changes:
            yield from self._change(change)
        if step.has_more_changes:
            yield _INDENT + self._paint("\N{HORIZONTAL ELLIPSIS} and more", _DIM)
        # The user has the request in a file, and the changes lead to what the client gets.
        if message and (self._is_full or step.what not in ("sends", "receives")):
            yield from self._message(message)

    def _change(self, change: Change) -> Iterator[str]:
        path, before, after = change.path, change.before, change.after
        if before is not None and after is not None and len(path + before + after) <= _ONE_LINE:
            yield _INDENT + self._paint(f"~ {path}: {before} -> {after}", _YELLOW)
            return
        for sign, value, colour in (("-", before, _RED), ("+", after, _GREEN)):
            if value is not None:
                yield _INDENT + self._paint(f"{sign} {path}: {value}", colour)

    def _message(self, message: Message) -> Iterator[str]:
        for name, value in message.headers:
            yield _INDENT + self._paint(f"{name}: {value}", _DIM)
        for line in message.body.rstrip("\n").split("\n") if message.body else ():
            yield _INDENT + self._paint(line)

    def _paint(self, text: str, colour: str = "") -> str:
        """All text passes here, so none can move the cursor or forge a line."""
        text = escape_controls(text).replace("\n", "\\n")
        return f"\x1b[{colour}m{text}\x1b[0m" if self._has_colour and colour and text else text


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.1 else 0}f} ms"


def _ending(summary: Summary) -> str:
    if summary.outcome == NOT_SENT and summary.parent:
        return "This was not sent, so the plugin was given a 503."
    if summary.outcome == NOT_SENT:
        return "Nothing was sent. Add --send to send it, and to see the way back."
    words = {"ok": "Done", "answered": "Answered by a plugin", "rejected": "Refused"}
    facts = [f"status {summary.status}", _milliseconds(summary.seconds)]
    if summary.ttft is not None:
        facts.append(f"first token after {_milliseconds(summary.ttft)}")
    if summary.input_tokens is not None:
        facts.append(f"{summary.input_tokens:,} tokens in")
    if summary.output_tokens:
        facts.append(f"{'about ' if summary.estimated else ''}{summary.output_tokens:,} tokens out")
    return f"{words.get(summary.outcome or '', 'Failed')}: {', '.join(facts)}."
