import asyncio
from dataclasses import dataclass

from tokenweir import Exchange, Reply, hookimpl, request_texts


@dataclass
class OwnBackend:
    """Serve one model from Python code: this one says the prompt backwards, a word at a time."""

    model: str = "backwards"

    # In on_forward, so that every other plugin has had the request first. With several
    # backends, give the model a route to any of them; nothing is sent there.
    @hookimpl
    def on_forward(self, exchange: Exchange) -> Reply | None:
        if exchange.generates and exchange.body.get("model") == self.model:
            return Reply.stream(self.generate(exchange))
        return None

    async def generate(self, exchange: Exchange):
        asked = [text.value for text in request_texts(exchange) if text.role == "user"]
        words = " ".join(asked[-1:]).split()[::-1]
        for n, word in enumerate(words[: exchange.max_output_tokens]):
            await asyncio.sleep(0.01)  # Where a real one would wait for its model.
            yield f" {word}" if n else word
        if words[: exchange.max_output_tokens] != words:
            yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}
