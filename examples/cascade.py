from dataclasses import dataclass

from tokenweir import Exchange, Reply, hookimpl

INSTRUCTION = "If you are not sure of the answer, say only UNSURE."


@dataclass
class Cascade:
    """Let a cheap model answer what it can, and the model that the client named the rest."""

    cheap: str

    @hookimpl
    async def on_request(self, exchange: Exchange) -> Reply | None:
        if exchange.parent or not exchange.generates:
            return None
        body = exchange.as_chat() | {"model": self.cheap}
        body["messages"].insert(0, {"role": "system", "content": INSTRUCTION})
        reply = await exchange.ask(body)
        if reply.is_error or "UNSURE" in reply.output_text:
            return None
        return reply
