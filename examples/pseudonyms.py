from tokenweir import Exchange, Rewrite, TextPlugin, hookimpl

ADDRESS = r"[\w.+-]+@[\w-]+(\.[\w-]+)+"
EVERYWHERE = ("text", "reasoning", "arguments")


class Pseudonyms(TextPlugin):
    """Show the model stand-ins for e-mail addresses, and put the real ones back in its reply."""

    @hookimpl
    async def on_request(self, exchange: Exchange) -> None:
        stand_ins = exchange.state["stand_ins"] = {}

        def hide(match):
            return stand_ins.setdefault(match[0], f"person{len(stand_ins) + 1}@example.com")

        await Rewrite(ADDRESS, hide, kinds=EVERYWHERE).request_async(exchange)

    def rewrite(self, exchange: Exchange) -> Rewrite | None:
        real = {fake: address for address, fake in exchange.state.get("stand_ins", {}).items()}
        if not real:
            return None
        return Rewrite(r"person\d+@example\.com", lambda m: real.get(m[0], m[0]), kinds=EVERYWHERE)
