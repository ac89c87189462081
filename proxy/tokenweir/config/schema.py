"""The config file as a JSON Schema, made from the types that `Node.read` goes by.

An editor gives a scalar its type by YAML's rules, where the loader goes by what is wanted. So each
type here also takes the other scalars that the loader would, and any text with a `${NAME}`.
"""

import contextlib
import dataclasses
import inspect
import logging
import re
import tokenize
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import yaml

from tokenweir.config import model, typed_yaml
from tokenweir.config.engine import EngineOptions
from tokenweir.config.keys import Key
from tokenweir.config.load import FileKeys, RouteKeys
from tokenweir.config.mock import MockOptions
from tokenweir.config.plugins import installed, plugin_in
from tokenweir.plugin_host.chain import describe
from tokenweir.util import units

log = logging.getLogger("tokenweir")
Schema = dict[str, Any]
_NULL: Schema = {"type": "null"}
_TEXT: Schema = {"type": ["string", "number", "boolean"]}
_NO_OPTIONS: Schema = {"type": ["object", "null"], "additionalProperties": False}
_JOINER = "[-_. ]?"


def config_schema() -> Schema:
    builder = _Builder()
    root = builder.options(FileKeys)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "tokenweir config",
        **root,
        "definitions": builder.definitions,
    }


class _Builder:
    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}
        self._names: dict[object, str] = {}
        #: For the keys that load.py takes as a plain `Node` and reads in a second step.
        self._by_key: dict[tuple[object, str], Callable[[], Schema]] = {
            (FileKeys, "backends"): self._backends,
            (FileKeys, "routes"): lambda: _list_of(self._named(RouteKeys)),
            (FileKeys, "plugins"): self._plugins,
            (FileKeys, "keys"): lambda: self.of(dict[str, Key | list[str]]),
            (RouteKeys, "backend"): lambda: _TEXT,
            (RouteKeys, "fallback"): lambda: self.of(list[str | model.Destination]),
            (RouteKeys, "without"): lambda: self.of(list[str]),
            (RouteKeys, "plugins"): self._plugins,
        }

    def of(self, wanted: Any) -> Schema:
        kind, arguments = typed_yaml.kind_of(wanted), typing.get_args(wanted)
        if kind in (Any, object, inspect.Parameter.empty, typed_yaml.Node):
            return {}
        if kind is types.NoneType:
            return _NULL
        if kind in (typing.Union, types.UnionType):
            return _any_of(*map(self.of, arguments))
        if kind in typed_yaml.COLLECTIONS:
            item_type = arguments[0] if arguments else Any
            return _list_of(self.of(item_type))
        if kind in typed_yaml.MAPPINGS:
            key_type, value_type = arguments or (str, Any)
            schema = {"type": ["object", "null"], "additionalProperties": self.of(value_type)}
            return schema if key_type is str else schema | {"propertyNames": self.of(key_type)}
        if dataclasses.is_dataclass(kind):
            named = self._named(wanted)
            return (
                _any_of(named, {"type": ["string", "integer"]})
                if hasattr(kind, "from_text")
                else named
            )
        if choices := typed_yaml.choices_in(wanted):
            spelt = [yaml.safe_load(name) for name in choices if re.fullmatch(r"[\w.-]+", name)]
            # To some parsers, `off` is false.
            others = [each for each in spelt if isinstance(each, bool | int | float)]
            return _any_of(
                {"enum": [*choices, *others]}, _text_like(_in_any_case(choices, _JOINER))
            )
        if kind is bool:
            return _any_of({"type": "boolean"}, _text_like(_in_any_case(typed_yaml.BOOLEANS)))
        if kind in (int, float, *units.UNITS):
            texts = [typed_yaml.NUMBER, *([units.QUANTITY] if kind in units.UNITS else [])]
            number = msgspec.json.schema(wanted)  # With its range.
            return _any_of(number, *(_text_like(each.pattern) for each in texts))
        return _TEXT

    def options(self, factory: Any) -> Schema:
        """The mapping that `Node.build` takes."""
        properties, required, notes = {}, [], _field_notes(factory)
        for name, parameter in typed_yaml.options_of(factory).items():
            by_key = self._by_key.get((factory, name))
            schema = by_key() if by_key else self.of(parameter.annotation)
            if parameter.default is parameter.empty:
                required.append(name)
            else:
                schema = _any_of(schema, _NULL)
            about: Schema = {"description": notes[name]} if name in notes else {}
            if type(parameter.default) in (str, int, float, bool):
                about["default"] = parameter.default
            properties[name] = _annotated(schema, about)
        schema = _NO_OPTIONS | {"properties": properties}
        return schema | {"type": "object", "required": required} if required else schema

    def _named(self, factory: Any) -> Schema:
        """By reference, since a dataclass may hold others of its own kind."""
        if factory not in self._names:
            name = re.sub(r"\W", "", factory.__name__).lstrip("_")
            while name in self._names.values():
                name += "_"
            self._names[factory] = name
            try:
                self.definitions[name] = self.options(factory)
            except Exception:
                self.definitions[name] = {}
                raise
        return {"$ref": f"#/definitions/{self._names[factory]}"}

    def _backends(self) -> Schema:
        kinds = map(self._named, (model.UpstreamOptions, EngineOptions, MockOptions))
        return {
            "type": ["object", "null"],
            "additionalProperties": _any_of(*kinds),
        }

    def _plugins(self) -> Schema:
        if "plugin" not in self.definitions:
            self.definitions["plugin"] = self._plugin_entry()
        return _list_of({"$ref": "#/definitions/plugin"})

    def _plugin_entry(self) -> Schema:
        known: dict[str, Schema] = {"defaults": _NO_OPTIONS}
        need_options = []
        for name, point in sorted(installed().items()):
            try:
                plugin = plugin_in(point.load())
                schema = self.options(plugin) if inspect.isclass(plugin) else _NO_OPTIONS
            except Exception as error:
                log.warning("Plugin %s does not load: %s", name, describe(error))
                continue
            summary = (inspect.getdoc(plugin) or "").partition("\n")[0]
            known[name] = schema | {"description": summary}
            need_options += [name] if "required" in schema else []
        # Any other name may be a module's, whose options only `tokenweir check` can know.
        other = _TEXT | {"not": {"enum": need_options}} if need_options else _TEXT
        with_options = {"type": "object", "minProperties": 1, "maxProperties": 1}
        alone = {"enum": [name for name in known if name not in need_options]}
        return _any_of(alone, other, with_options | {"properties": known})


def _list_of(item: Schema) -> Schema:
    """A single value stands for a list of one, and nothing for an empty one."""
    return _any_of({"type": "array", "items": item}, item, _NULL)


def _any_of(*schemas: Schema) -> Schema:
    flat = [each for schema in schemas for each in schema.get("anyOf", [schema])]
    distinct = [each for place, each in enumerate(flat) if each not in flat[:place]]
    return {} if {} in distinct else {"anyOf": distinct}


def _annotated(schema: Schema, about: Schema) -> Schema:
    # In draft 7, whatever stands beside a $ref is ignored.
    return about | ({"allOf": [schema]} if about and "$ref" in schema else schema)


def _text_like(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$|{typed_yaml.VARIABLE.pattern}"}


def _in_any_case(words: Iterable[str], joiner: str = "") -> str:
    """JSON Schema's patterns have no flag for this. `joiner` may stand between any two letters."""

    def letter(one: str) -> str:
        if one.isascii() and one.isalpha():
            return f"[{one.lower()}{one.upper()}]"
        return f"\\{one}" if one in r"\^$.|?*+()[]{}" else one

    return "|".join(joiner.join(map(letter, typed_yaml.letters_of(word))) for word in words)


def _field_notes(kind: type) -> dict[str, str]:
    """The `#:` comments above the fields, for an editor to show."""
    notes = {}
    for each in reversed(kind.__mro__):
        with contextlib.suppress(OSError, TypeError):
            words: list[str] = []
            for token in tokenize.generate_tokens(iter(inspect.getsourcelines(each)[0]).__next__):
                if token.type == tokenize.COMMENT and token.line.lstrip().startswith("#: "):
                    words += token.string.split()[1:]
                elif token.type == tokenize.NAME and words:
                    notes[token.string], words = " ".join(words), []
    return notes
