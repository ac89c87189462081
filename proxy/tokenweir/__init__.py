"""tokenweir's plugin API. What is not exported here is internal."""

from tokenweir.assembly import Assembler
from tokenweir.content import carries_output, choices_of, is_blank
from tokenweir.endpoints import Endpoint
from tokenweir.errors import Reject, StreamCut
from tokenweir.event import Event
from tokenweir.exchange import Backend, Exchange, Stats
from tokenweir.hooks import hookimpl
from tokenweir.metrics import counter, gauge, histogram
from tokenweir.reply import Reply
from tokenweir.text.places import Text, request_texts
from tokenweir.text.rewrite import Rewrite, TextPlugin
from tokenweir.token_metrics import TokenMetrics

__all__ = [
    "Assembler",
    "Backend",
    "Endpoint",
    "Event",
    "Exchange",
    "Reject",
    "Reply",
    "Rewrite",
    "Stats",
    "StreamCut",
    "Text",
    "TextPlugin",
    "TokenMetrics",
    "carries_output",
    "choices_of",
    "counter",
    "gauge",
    "histogram",
    "hookimpl",
    "is_blank",
    "request_texts",
]
