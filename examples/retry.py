import re
from dataclasses import dataclass

from tokenweir import Exchange, Reject, Reply, hookimpl


@dataclass
class Retry:
    """Ask again, saying what was wrong, until the answer matches a pattern."""

    pattern: re.Pattern[str]
    tries: int = 3

    @hookimpl
    async def on_request(self, exchange: Exchange) -> Reply | None:
        if exchange.parent or not exchange.generates:
            return None
        body = exchange.as_chat()
        if (body.get("n") or 1) != 1:
            raise Reject("Only one choice can be checked.", param="n")
        for _ in range(self.tries):
            reply = await exchange.ask(body)
            if reply.is_error or self.pattern.search(reply.output_text):
                return reply
            body["messages"] += [
                {"role": "assistant", "content": reply.output_text},
                {"role": "user", "content": f"Again, and make it match {self.pattern.pattern}"},
            ]
        raise Reject(f"No answer passed the check in {self.tries} tries.", 502)
