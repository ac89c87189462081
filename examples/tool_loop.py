import time

from tokenweir import Assembler, Exchange, Reject, Reply, choices_of, hookimpl

TOOL = {"type": "function", "function": {"name": "clock", "description": "The date and time."}}
MOST_ROUNDS = 5


@hookimpl
def on_request(exchange: Exchange) -> Reply | None:
    """Give the model a tool that runs here. A client with tools of its own is left alone."""
    if exchange.generates and not (exchange.tools or exchange.parent):
        return Reply.stream(converse(exchange, exchange.as_chat() | {"tools": [TOOL]}))
    return None


async def converse(exchange: Exchange, body: dict):
    for _ in range(MOST_ROUNDS):
        assembler, is_calling = Assembler(), False
        async for event in exchange.ask_stream(body):
            assembler.add(event)
            for choice in choices_of(event.json):
                is_calling |= bool(choice["delta"].get("tool_calls"))
                if not is_calling:
                    yield event
        if not is_calling:
            return
        body["messages"].append(message := assembler.json["choices"][0]["message"])
        for call in message["tool_calls"]:
            result = {"role": "tool", "tool_call_id": call["id"], "content": time.ctime()}
            body["messages"].append(result)
    raise Reject(f"The model was still calling tools after {MOST_ROUNDS} rounds.", 502)
