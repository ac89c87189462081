"""Turn the entries of a `plugins:` list into plugins."""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

from tokenweir.config.typed_yaml import Node
from tokenweir.plugin_host import hookspecs, plugin_code
from tokenweir.plugin_host.chain import Chain, Plugin, describe
from tokenweir.util.errors import StartupError, suggest

DEFAULTS = (
    "validate",
    "merge_nvext",
    "metric_comments",
    "trim_empty",
    "filter_fields",
    "translate_dialect",
)


@functools.cache
def installed() -> dict[str, importlib.metadata.EntryPoint]:
    """The entry points by name. No other package can take a built-in's name."""
    found = importlib.metadata.entry_points(group=hookspecs.PROJECT)
    return {point.name: point for point in sorted(found, key=_is_built_in)}


def load_plugins(entries: list[Node]) -> list[Plugin]:
    plugins: list[Plugin] = []
    for entry in entries:
        name, options = _split(entry)
        if name == "defaults" and options.members():
            raise entry.error("defaults takes no options; list the built-ins one by one")
        for each in DEFAULTS if name == "defaults" else [name]:
            try:
                plugins.append(_load(each, entry, options))
            except StartupError:
                raise
            except BaseException as error:  # A plugin may call sys.exit().
                raise entry.error(f"plugin {each} did not load: {describe(error)}") from error
        try:
            Chain(plugins[-1:])
        except ValueError as error:
            raise entry.error(str(error)) from error
    return plugins


def plugins_named(root: Node, name: str) -> list[object]:
    """A config's entries of one plugin. The rest is not read, so it needs none of its secrets."""

    def listed(holder: Node, key: str) -> list[Node]:
        return holder.members()[key][1].items() if key in holder.members() else []

    entries = [each for at in (root, *listed(root, "routes")) for each in listed(at, "plugins")]
    named = [entry for entry in entries if _split(entry)[0] == name]
    return [plugin.instance for plugin in load_plugins(named)]


def hooks_of(plugin: object) -> list[str]:
    """The names of the hooks that a class or module marks as its own."""
    marker = f"{hookspecs.PROJECT}_impl"
    return [
        getattr(member, marker)["specname"] or name
        for name, member in inspect.getmembers(plugin, inspect.isroutine)
        if hasattr(member, marker)
    ]


def plugin_in(found: object) -> object:
    """A module that has no hooks of its own stands for its one plugin class."""
    if not inspect.ismodule(found) or hooks_of(found):
        return found
    classes = {
        name: member
        for name, member in vars(found).items()
        if inspect.isclass(member)
        and member.__module__ == found.__name__
        and (hooks_of(member) or set(hookspecs.HOOKS) & set(dir(member)))
    }
    if len(classes) > 1:
        raise ValueError(f"it holds several plugins; add :{' or :'.join(classes)} to choose one")
    return next(iter(classes.values()), found)


def _is_built_in(point: importlib.metadata.EntryPoint) -> bool:
    return point.dist is not None and point.dist.name == hookspecs.PROJECT


def _split(entry: Node) -> tuple[str, Node]:
    if not entry.is_mapping:
        return entry.read(str), entry.emptied()
    members = list(entry.members().values())
    if len(members) != 1:
        raise entry.error("an entry names one plugin; indent its options further than its name")
    name, options = members[0]
    return name.read(str), options


def _load(name: str, entry: Node, options: Node) -> Plugin:
    point = installed().get(name)
    built_in = point is not None and _is_built_in(point)
    try:
        with contextlib.nullcontext() if built_in else plugin_code.noting_imports():
            found = plugin_in(point.load() if point else _import(name, entry))
    except ValueError as error:
        raise entry.error(f"plugin {name} did not load: {error}") from error
    if inspect.isclass(found):
        found = options.build(found)
    elif options.members():
        raise entry.error(f"plugin {name} is not a class, so it takes no options")
    return Plugin(name, found, built_in, only_edits=built_in and name in DEFAULTS)


def _import(name: str, entry: Node) -> object:
    source, _, attribute = name.rpartition(":") if ":" in name else (name, "", "")
    if source.endswith(".py"):
        path = (entry.folder / Path(source).expanduser()).resolve()
        plugin_code.files.add(path)
        if not path.is_file():
            raise entry.error(f"there is no file {path}; paths are relative to the config file")
        module = _import_file(path)
    else:
        _allow_imports_from(entry.folder)
        try:
            module = importlib.import_module(source.lstrip("."))
        except ModuleNotFoundError as error:
            if not f"{source.lstrip('.')}.".startswith(f"{error.name}."):
                raise
            hint = suggest(source, [*installed(), "defaults"])
            raise entry.error(f"there is no plugin or module {source}; {hint}") from None
    if not attribute:
        return module
    if not hasattr(module, attribute):
        classes = [key for key, value in inspect.getmembers(module) if hooks_of(value)]
        raise entry.error(f"{source} has no {attribute}; {suggest(attribute, classes)}")
    return getattr(module, attribute)


def _import_file(path: Path) -> ModuleType:
    # Named after its whole path, so that it hides no module and no other plugin file.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        _allow_imports_from(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _allow_imports_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
