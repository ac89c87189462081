from tokenweir import choices_of, hookimpl


@hookimpl
def on_request(exchange):
    exchange.max_output_tokens = min(exchange.max_output_tokens or 50, 50)


@hookimpl
async def on_stream(events):
    async for event in events:
        for choice in choices_of(event.json):
            if text := (choice.get("delta") or {}).get("content"):
                choice["delta"]["content"] = text.upper()
        yield event
