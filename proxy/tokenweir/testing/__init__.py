"""Test plugins on the proxy's real request path, with a scripted backend and no sockets."""

from tokenweir.testing.builders import chunk, events, reply
from tokenweir.testing.result import Result, ToolCall
from tokenweir.testing.rig import Rig, run
from tokenweir.testing.script import CUT, HANG_UP, STALL, Pause
from tokenweir.testing.splits import assert_same_at_every_split

__all__ = [
    "CUT",
    "HANG_UP",
    "STALL",
    "Pause",
    "Result",
    "Rig",
    "ToolCall",
    "assert_same_at_every_split",
    "chunk",
    "events",
    "reply",
    "run",
]
