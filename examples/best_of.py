import asyncio
import re
from dataclasses import dataclass

from tokenweir import Exchange, Reply, hookimpl


@dataclass
class BestOf:
    """Generate `n` answers at once, and have a judge choose one."""

    judge: str
    n: int = 3

    @hookimpl
    async def on_request(self, exchange: Exchange) -> Reply | None:
        if exchange.parent or not exchange.generates:
            return None
        body = exchange.as_chat()
        replies = await asyncio.gather(*(exchange.ask(body) for _ in range(self.n)))
        good = {str(n): reply for n, reply in enumerate(replies, 1) if not reply.is_error}
        if not good:
            return replies[0]
        listed = "\n\n".join(f"Answer {n}: {reply.output_text}" for n, reply in good.items())
        question = {"role": "user", "content": f"{listed}\n\nGive the number of the best answer."}
        verdict = await exchange.ask(
            {"model": self.judge, "messages": [*body["messages"], question]}
        )
        chosen = [n for n in re.findall(r"\d+", verdict.output_text) if n in good]
        return good[(chosen or list(good))[0]]
