"""Whether a server stops generating when its client hangs up. Only its own state can show that."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator

from tokenweir.apis.base import Json
from tokenweir.apis.shapes import carries_output
from tokenweir.backends.embedded import Engine
from tokenweir.debug.probe.subject import Finding, Subject, unclear
from tokenweir.net.headers import Headers
from tokenweir.process.keeper.process_tree import cpu_seconds
from tokenweir.util import jsonio

#: What is generated in vain by a server that does not stop.
MOST_TOKENS = 2000
_TIMED_TOKENS = 10
# Seconds after the hang-up. A server may take the shorter time to notice it.
_TIME_TO_NOTICE, _LONGEST_WATCH = 2.0, 5.0
_RUNNING = re.compile(
    rb"^(?:vllm:num_requests_running|llamacpp:requests_processing)(?:\{.*\})? ([\d.]+)", re.M
)


async def stops_on_hang_up(subject: Subject) -> Finding:
    if (is_busy := await _is_busy(subject)) is None:
        return unclear("it does not show whether it is generating")
    if is_busy and not await _falls_idle(subject, _TIME_TO_NOTICE):
        return unclear("it is busy with other requests")
    # Otherwise the reply might end by itself just after the hang-up.
    if not (await subject.chat("Say hi.", 48, ignore_eos=True)).is_cut:
        return unclear("it cannot be made to go on generating")
    most = min(MOST_TOKENS, (subject.context or 1024) - 128)
    body = subject.chat_body("Count from 1 to 1000.", most) | {"ignore_eos": True}
    async with subject.stream("chat", body) as events:
        # The first wait includes the prompt. Of the others, the faster is the safer guess.
        _, *waits = [await _seconds_for_tokens(events) for _ in range(3)]
        would_end_at = time.monotonic() + min(waits) / _TIMED_TOKENS * (most - 3 * _TIMED_TOKENS)
        if not await _is_busy(subject):
            return unclear("it was not seen generating")
    watch = min((would_end_at - time.monotonic()) / 3, _LONGEST_WATCH)
    if watch > _TIME_TO_NOTICE / 2 and await _falls_idle(subject, watch):
        return Finding("yes", "it fell idle long before the reply would have ended")
    if watch < _TIME_TO_NOTICE:
        return unclear("it generates too fast for a stop to be told from the end")
    return Finding("no", f"it was still generating {watch:.0f} s later")


async def _seconds_for_tokens(events: AsyncIterator[Json]) -> float:
    began, seen = time.monotonic(), 0
    async for json in events:
        if (seen := seen + carries_output(json)) == _TIMED_TOKENS:
            return time.monotonic() - began
    return 0


async def _falls_idle(subject: Subject, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while await _is_busy(subject) is not False:
                await asyncio.sleep(0.05)
            return True
    return False


async def _is_busy(subject: Subject) -> bool | None:
    replica = subject.replica
    if isinstance(replica, Engine):
        # It is this process's only child.
        before = cpu_seconds()
        await asyncio.sleep(0.25)
        return cpu_seconds() - before > 0.015
    if subject.dialect == "llamacpp":
        with contextlib.suppress(ValueError, TypeError, KeyError):
            slots = jsonio.loads((await replica.get("/slots", Headers()))._bytes or b"")
            states = [slot["is_processing"] for slot in slots]
            subject.slots = len(states)
            return any(states)
    running = _RUNNING.findall((await replica.get("/metrics", Headers()))._bytes or b"")
    return any(each.strip(b"0.") for each in running) if running else None
