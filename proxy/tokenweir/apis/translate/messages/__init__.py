"""Anthropic's Messages API, to and from chat."""

from tokenweir.apis.translate.messages.cleanup import without_billing_line, without_own_blocks
from tokenweir.apis.translate.messages.models import model_entry, model_list
from tokenweir.apis.translate.messages.translator import MessagesTranslator

__all__ = [
    "MessagesTranslator",
    "model_entry",
    "model_list",
    "without_billing_line",
    "without_own_blocks",
]
