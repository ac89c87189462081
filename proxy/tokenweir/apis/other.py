"""Any path that no API claims."""

import re
from collections.abc import Container
from typing import Any

from tokenweir.apis.base import Api, Json
from tokenweir.apis.messages import Messages, is_from_its_client
from tokenweir.apis.texts import Text, item_texts, replies_in, reply_texts
from tokenweir.util.errors import Reject

_STORED_REPLIES = ("response", "response.compaction", "chat.completion")
_STORED_ITEMS = re.compile(r"/(responses|conversations|completions)/.+/(\w*items|messages)", re.I)


class Auxiliary(Api):
    """No model works on these, and both OpenAI's clients and Anthropic's call them."""

    is_inference = caches_prompts = False

    def error(self, error: Reject, request_headers: Container[str]) -> Json:
        is_anthropics = is_from_its_client(request_headers) or "/messages/" in self.path
        return Messages(self.path).error(error, ()) if is_anthropics else error.json


class Other(Auxiliary):
    endpoint = "other"
    is_known = takes_json = replies_in_json = False

    def may_cost_tokens(self, method: str) -> bool:
        # A stored reply that is fetched or cancelled shows its usage again.
        return method == "POST" and not self.path.endswith("/cancel")

    def generated_texts(self, json: Any) -> tuple[list[Json], list[Text]]:
        # Fetching what a server has stored would otherwise be a way round a rewrite.
        if _STORED_ITEMS.search(self.path):
            return replies_in(json), item_texts(json)
        replies = [each for each in replies_in(json) if each.get("object") in _STORED_REPLIES]
        return replies, reply_texts(replies)
