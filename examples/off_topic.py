import re
from dataclasses import dataclass

from tokenweir import Exchange, Reply, hookimpl, request_texts


@dataclass
class OffTopic:
    """Answer some questions with a fixed text, without asking the model."""

    topics: list[re.Pattern[str]]
    answer: str = "I can't help with that here."

    @hookimpl
    def on_request(self, exchange: Exchange) -> Reply | None:
        asked = [text.value for text in request_texts(exchange) if text.role == "user"]
        if any(topic.search(text) for topic in self.topics for text in asked):
            return Reply.text(exchange, self.answer)
        return None
