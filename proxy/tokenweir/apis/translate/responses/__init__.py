"""OpenAI's Responses API on a server that speaks only chat."""

from tokenweir.apis.translate.responses.own_items import is_own_id, without_own_items
from tokenweir.apis.translate.responses.translator import CompactTranslator, ResponsesTranslator

__all__ = ["CompactTranslator", "ResponsesTranslator", "is_own_id", "without_own_items"]
