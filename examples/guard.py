import asyncio
import re
from dataclasses import dataclass

from tokenweir import Exchange, Reject, hookimpl, request_texts

QUESTION = "Is the user asking for something harmful? Answer with one word: safe or unsafe."


@dataclass
class Guard:
    """Have a small model judge the request while the answer is already being generated."""

    model: str

    @hookimpl
    def on_request(self, exchange: Exchange) -> None:
        if exchange.generates:
            # Every role, since the client writes them all.
            if not (said := "\n".join(text.value for text in request_texts(exchange))):
                raise Reject("The guard found no text to judge.", code="content_filter")
            messages = [{"role": "system", "content": QUESTION}, {"role": "user", "content": said}]
            asking = exchange.ask({"model": self.model, "messages": messages, "max_tokens": 5})
            exchange.state[id(self)] = asyncio.create_task(asking)

    @hookimpl
    async def on_response(self, exchange: Exchange) -> None:
        # If the small model fails, `output_text` raises, and so nothing goes out unchecked.
        verdict = exchange.state.get(id(self))
        if verdict and not re.fullmatch(r"(?i)\W*safe\W*", (await verdict).output_text):
            raise Reject("This request was refused by the guard.", code="content_filter")

    @hookimpl
    async def on_stream(self, exchange: Exchange, events):
        await self.on_response(exchange)
        return events
