"""Go through the backends, and print the findings as they come."""

import argparse
import contextlib
import functools
import glob
import json
import logging
import textwrap
from collections.abc import Awaitable, Callable

from tokenweir.backends import dialects
from tokenweir.backends.on_demand import OnDemand
from tokenweir.backends.pool import Pool
from tokenweir.backends.replica import Replica
from tokenweir.config.load import load_config
from tokenweir.config.mock import MockOptions
from tokenweir.config.model import Config, UpstreamOptions
from tokenweir.debug.probe import advice, api_checks, chat_checks, hang_up
from tokenweir.debug.probe.subject import Finding, Refused, Subject, unclear
from tokenweir.debug.tracing.masking import Masker
from tokenweir.hub.hub import Hub
from tokenweir.net.headers import Headers
from tokenweir.util.errors import Failure, StartupError, Unreachable, suggest

Check = Callable[[Subject], Awaitable[Finding]]
_CHAT_CHECKS: dict[str, Check] = {
    "streamed usage": chat_checks.streamed_usage,
    "tools": chat_checks.tools,
    "required call": chat_checks.required_call,
    "JSON Schema": chat_checks.json_schema,
    "reasoning field": chat_checks.reasoning_field,
    "prefix cache": chat_checks.prefix_cache,
    "stop on hang-up": hang_up.stops_on_hang_up,
}
_NOTICE = (
    "This will generate a few tokens on each backend: some hundreds, in about 20 small requests.\n"
    "A paid API charges for them. A server of your own that ignores a hang-up generates "
    f"{hang_up.MOST_TOKENS:,} more."
)
_NEEDS_CHAT = unclear("it needs chat")
_LONGEST_EVIDENCE = 200


async def probe(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, upstream=arguments.upstream)
    for name in arguments.backend:
        if name not in config.backends:
            raise StartupError(f"there is no backend {name}; {suggest(name, config.backends)}")
    # The findings say what the warnings would.
    logging.getLogger("tokenweir").setLevel(logging.ERROR)
    print(_NOTICE, flush=True)
    run = _Run(config, arguments.model, arguments.timeout)
    for name in arguments.backend or config.backends:
        await run.try_backend(name)
    run.print_advice(with_url=bool(arguments.upstream))
    if run.silent:
        raise StartupError(f"no request worked on {', '.join(run.silent)}")


class _Run:
    def __init__(self, config: Config, model: str | None, patience: float) -> None:
        self._config = config
        self._model = model
        self._patience = patience
        self._masker = Masker.of(config)
        self._settings: dict[str, advice.Settings] = {}
        self._flags: list[str] = []
        #: The servers on which nothing worked.
        self.silent: list[str] = []

    async def try_backend(self, name: str) -> None:
        """With a hub of its own, so that what it starts is stopped before the next backend."""
        options = self._config.backends[name]
        if isinstance(options, MockOptions):
            return print(f"\nbackend {name}: a mock, with nothing to find out")
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((hub := Hub()).close)
            stack.push_async_callback((pool := Pool(name, self._config)).close)
            await pool.start(hub, has_fallback=False)
            for replica in list(pool.replicas):
                print(f"\nbackend {name}, {replica.url or 'embedded'}", flush=True)
                try:
                    if isinstance(replica, OnDemand):
                        stack.callback((await replica.wake()).release)
                    has_worked = await self._try_replica(pool, replica)
                except Failure as failure:
                    has_worked = False
                    print(f"  {self._clean(failure.message)}")
                if not has_worked:
                    self.silent.append(replica.url or name)
        return None

    async def _try_replica(self, pool: Pool, replica: Replica) -> bool:
        subject, listed = await self._meet(pool, replica)
        findings: dict[str, Finding] = {}

        def show(name: str, found: Finding) -> None:
            findings[name] = found
            print(
                f"  {name:<17}{found.verdict:<16}{self._clean(found.evidence)}".rstrip(), flush=True
            )

        tried: dict[str, Finding | Refused] = {}
        for endpoint in api_checks.SHAPES:
            run: Check = functools.partial(api_checks.answers, endpoint)
            tried[endpoint] = await _try(run, subject, is_first=not tried)
        has_worked = any(isinstance(e, Finding) and e.verdict == "yes" for e in tried.values())
        for endpoint, outcome in tried.items():
            show(endpoint, _judge(outcome, has_worked))
        for name, run in _CHAT_CHECKS.items():
            has_chat = findings["chat"].verdict == "yes"
            show(name, _judge(await _try(run, subject), True) if has_chat else _NEEDS_CHAT)
        if isinstance(pool.options, UpstreamOptions):
            settings = advice.settings_for(pool.options, subject, findings, listed)
            self._settings[pool.name] = self._settings.get(pool.name, {}) | settings
            self._flags += [f"{pool.name}, {each}" for each in advice.flags_for(subject, findings)]
        return has_worked

    async def _meet(self, pool: Pool, replica: Replica) -> tuple[Subject, list[str]]:
        """What the server is, and which of its models to try."""
        listing = await replica.get("/v1/models", Headers())
        dialect = dialects.by_address(replica.address) or await dialects.recognise(
            listing, lambda path: replica.get(path, Headers())
        )
        if dialect in (None, "generic") and (named := getattr(pool.options, "dialect", "auto")):
            dialect = (dialect or "unknown") if named == "auto" else named
        entries = {entry["id"]: entry for entry in pool.remember(listing)}
        model = self._model or self._configured_model(pool)
        model = model or min(entries, key=lambda name: "embed" in name.lower(), default=pool.name)
        others = f" (of {len(entries)}; choose with --model)" if len(entries) > 1 else ""
        print(f"  {self._clean(f'model {model}{others}, dialect {dialect}')}", flush=True)
        entry = entries.get(model) or next(iter(entries.values()), {})
        context = entry.get("max_model_len") if type(entry.get("max_model_len")) is int else None
        subject = Subject(replica, model, dialect, context, self._patience)
        return subject, [*entries, *pool.declared_models]

    def _configured_model(self, pool: Pool) -> str | None:
        """The first name that a client's request would arrive with."""
        names = [
            stop.upstream_model or name
            for route in self._config.routes
            for stop in route.destinations
            for name in route.models
            if stop.backend == pool.name and (stop.upstream_model or not glob.has_magic(name))
        ]
        return next(iter(names + pool.declared_models), None)

    def _clean(self, text: str) -> str:
        """A server's words may quote a key, or hold a terminal's control characters."""
        printable = "".join(c if c.isprintable() else " " for c in self._masker.text(text))
        return textwrap.shorten(printable, _LONGEST_EVIDENCE, placeholder=" ...")

    def print_advice(self, with_url: bool) -> None:
        if self._flags:
            print("\nOn the servers:", *dict.fromkeys(self._flags), sep="\n  ")
        if not any(self._settings.values()):
            return print("\nNo config lines would help.")
        print("\nConfig lines that would help:\n\nbackends:")
        for name, settings in self._settings.items():
            options = self._config.backends[name]
            lines = [
                f"{key}: {json.dumps(value)}  # {why}" for key, (value, why) in settings.items()
            ]
            if with_url and isinstance(options, UpstreamOptions):
                lines.insert(0, f"url: {options.addresses[0].url}")
            if lines:
                print(f"  {name}:", *lines, sep="\n    ")
        return None


async def _try(check: Check, subject: Subject, is_first: bool = False) -> Finding | Refused:
    """Raises if the server is gone or silent, since the other checks would only wait for it too."""
    try:
        return await check(subject)
    except Refused as refusal:
        return refusal
    except Failure as failure:
        if is_first and (isinstance(failure, Unreachable) or failure.status == 504):
            raise
        return unclear(failure.message)


def _judge(outcome: Finding | Refused, has_worked: bool) -> Finding:
    """Unless some request has worked, a refusal may be about the model's name."""
    if isinstance(outcome, Finding):
        return outcome
    if outcome.is_final and has_worked:
        return Finding("no", f"refused, with {outcome}")
    return unclear(str(outcome))
