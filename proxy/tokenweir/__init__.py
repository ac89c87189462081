"""tokenweir's plugin API. What is not exported here is internal."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Assembler",
    "Backend",
    "CacheMiss",
    "Charge",
    "ConfigPath",
    "Endpoint",
    "Event",
    "Exchange",
    "Fingerprint",
    "KeyName",
    "Mebibytes",
    "Parting",
    "Prompt",
    "Reject",
    "Reply",
    "Rewrite",
    "Seconds",
    "Served",
    "Stats",
    "Store",
    "StreamCut",
    "Text",
    "TextPlugin",
    "TokenBypass",
    "TokenMetrics",
    "TranslationEdits",
    "carries_output",
    "choices_of",
    "counter",
    "gauge",
    "histogram",
    "hookimpl",
    "is_blank",
    "request_texts",
    "without_billing_line",
]

if TYPE_CHECKING:
    from tokenweir.apis.content import choices_of, is_blank
    from tokenweir.apis.endpoints import Endpoint
    from tokenweir.apis.shapes import Assembler, carries_output
    from tokenweir.apis.texts import Text
    from tokenweir.apis.translate.messages import without_billing_line
    from tokenweir.config.typed_yaml import ConfigPath, KeyName
    from tokenweir.core.exchange import Backend, Exchange, Stats
    from tokenweir.core.reply import Reply
    from tokenweir.core.store import Store
    from tokenweir.core.token_bypass import TokenBypass
    from tokenweir.net.event import Event
    from tokenweir.pipeline.charge import Charge
    from tokenweir.pipeline.translation_edits import TranslationEdits
    from tokenweir.plugin_host.hookspecs import hookimpl
    from tokenweir.telemetry.metric_comment import TokenMetrics
    from tokenweir.telemetry.metrics import counter, gauge, histogram
    from tokenweir.text.fields import request_texts
    from tokenweir.text.prefixes import CacheMiss, Fingerprint, Parting, Prompt, Served
    from tokenweir.text.rewrite import Rewrite, TextPlugin
    from tokenweir.util.errors import Reject, StreamCut
    from tokenweir.util.units import Mebibytes, Seconds
else:
    # Loaded on first use, so that the command handles signals before the slow imports begin.
    _EXPORTS = {
        "tokenweir.apis.shapes": ["Assembler", "carries_output"],
        "tokenweir.apis.texts": ["Text"],
        "tokenweir.apis.content": ["choices_of", "is_blank"],
        "tokenweir.apis.endpoints": ["Endpoint"],
        "tokenweir.apis.translate.messages": ["without_billing_line"],
        "tokenweir.pipeline.translation_edits": ["TranslationEdits"],
        "tokenweir.util.errors": ["Reject", "StreamCut"],
        "tokenweir.config.typed_yaml": ["ConfigPath", "KeyName"],
        "tokenweir.pipeline.charge": ["Charge"],
        "tokenweir.net.event": ["Event"],
        "tokenweir.core.exchange": ["Backend", "Exchange", "Stats"],
        "tokenweir.plugin_host.hookspecs": ["hookimpl"],
        "tokenweir.telemetry.metrics": ["counter", "gauge", "histogram"],
        "tokenweir.core.reply": ["Reply"],
        "tokenweir.core.store": ["Store"],
        "tokenweir.core.token_bypass": ["TokenBypass"],
        "tokenweir.text.fields": ["request_texts"],
        "tokenweir.text.prefixes": ["CacheMiss", "Fingerprint", "Parting", "Prompt", "Served"],
        "tokenweir.text.rewrite": ["Rewrite", "TextPlugin"],
        "tokenweir.telemetry.metric_comment": ["TokenMetrics"],
        "tokenweir.util.units": ["Mebibytes", "Seconds"],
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
