"""tokenweir's plugin API. What is not exported here is internal."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Assembler",
    "Backend",
    "Endpoint",
    "Event",
    "Exchange",
    "Mebibytes",
    "Reject",
    "Reply",
    "Rewrite",
    "Seconds",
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

if TYPE_CHECKING:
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
    from tokenweir.units import Mebibytes, Seconds
else:
    # Loaded on first use, so that the command handles signals before the slow imports begin.
    _EXPORTS = {
        "tokenweir.assembly": ["Assembler"],
        "tokenweir.content": ["carries_output", "choices_of", "is_blank"],
        "tokenweir.endpoints": ["Endpoint"],
        "tokenweir.errors": ["Reject", "StreamCut"],
        "tokenweir.event": ["Event"],
        "tokenweir.exchange": ["Backend", "Exchange", "Stats"],
        "tokenweir.hooks": ["hookimpl"],
        "tokenweir.metrics": ["counter", "gauge", "histogram"],
        "tokenweir.reply": ["Reply"],
        "tokenweir.text.places": ["Text", "request_texts"],
        "tokenweir.text.rewrite": ["Rewrite", "TextPlugin"],
        "tokenweir.token_metrics": ["TokenMetrics"],
        "tokenweir.units": ["Mebibytes", "Seconds"],
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module, names in _EXPORTS.items():
            loaded = importlib.import_module(module)
            globals().update({each: getattr(loaded, each) for each in names})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
