from dataclasses import dataclass

from tokenweir import Exchange, Reject, counter, hookimpl

TOKENS = counter("team_output_tokens_total", "Generated tokens, by team.", ["team"])


@dataclass
class TeamUsage:
    """Make each request name its team in a header, and count the team's tokens."""

    teams: list[str]

    @hookimpl
    def on_request(self, exchange: Exchange) -> None:
        team = exchange.headers.pop("X-Team", None)
        if team not in self.teams:
            raise Reject(f"Set X-Team to one of: {', '.join(self.teams)}", 403)
        exchange.state["team"] = team

    @hookimpl
    def on_finish(self, exchange: Exchange) -> None:
        if team := exchange.state.get("team"):
            TOKENS.labels(team).inc(exchange.stats.output_tokens)
