"""What the commands print."""

import dataclasses
import inspect
import json

from tokenweir.config.command import is_installed
from tokenweir.config.mock import MockOptions
from tokenweir.config.model import Config, Route, UpstreamOptions
from tokenweir.config.plugins import DEFAULTS, hooks_of, installed, plugin_in
from tokenweir.config.typed_yaml import options_of, type_in_words
from tokenweir.plugin_host.chain import describe
from tokenweir.plugin_host.hookspecs import HOOKS


def describe_config(config: Config, devices: dict[str, str | None] | None = None) -> str:
    lines = []
    for name, options in config.backends.items():
        if isinstance(options, UpstreamOptions):
            what = ", ".join(address.url for address in options.addresses)
            what += f" (dialect {options.dialect}{', key held' if options.api_key else ''})"
            if server := options.server:
                what += (
                    f", runs {server.program} {'at start-up' if server.preload else 'on first use'}"
                )
                what += "" if is_installed(server) else ", but there is no such program here"
        elif isinstance(options, MockOptions):
            what = "mock"
        else:
            unloaded = "embedded" if options.preload else "embedded, loads on first use"
            what = f"{options.model} ({(devices or {}).get(name) or unloaded})"
        lines.append(f"  backend {name}: {what}")
    if config.keys:
        shared = " (limits shared through Redis)" if config.redis else ""
        lines.append(f"  keys: {', '.join(config.keys.by_name)}{shared}")
    if config.workers > 1:
        lines.append(f"  workers: {config.workers}")
    lines.append(f"  chain: {config.chain}")
    for route in config.routes:
        lines.append(f"  route {', '.join(route.models)}: {describe_destinations(route)}")
        if route.chain.plugins != config.chain.plugins:
            lines.append(f"    chain: {route.chain}")
    return "\n".join(lines)


def describe_destinations(route: Route) -> str:
    return ", then ".join(
        f"{stop.backend} as {stop.upstream_model}" if stop.upstream_model else stop.backend
        for stop in route.destinations
    )


def describe_installed() -> str:
    names = [*DEFAULTS, *sorted(installed().keys() - set(DEFAULTS))]
    return "\n\n".join(map(_describe_plugin, names))


def _describe_plugin(name: str) -> str:
    point = installed()[name]
    origin = f"{point.dist.name} {point.dist.version}" if point.dist else point.value
    lines = [f"{name} ({origin}{', on by default' if name in DEFAULTS else ''})"]
    try:
        plugin = plugin_in(point.load())
        options = options_of(plugin) if inspect.isclass(plugin) else {}
    except Exception as error:
        return f"{lines[0]}\n  does not load: {describe(error)}"
    if summary := (inspect.getdoc(plugin) or "").partition("\n")[0]:
        lines.append(f"  {summary}")
    lines.append(f"  hooks: {', '.join(hook for hook in HOOKS if hook in hooks_of(plugin))}")
    fields = dataclasses.fields(plugin) if dataclasses.is_dataclass(plugin) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    for option, parameter in options.items():
        default = made.get(option, parameter.default)
        shown = f"default {json.dumps(default, default=str)}"
        need = "required" if default is parameter.empty else shown
        lines.append(f"  {option}: {type_in_words(parameter.annotation)} ({need})")
    return "\n".join(lines)
