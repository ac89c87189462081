"""Read YAML into typed objects, with errors that give the file, line and key.

The wanted type decides what a scalar means, so `api_key: 0123` and `model: no` stay text, and
`timeout: 6e2` and `port: ${PORT}` are numbers.
"""

import collections.abc
import dataclasses
import enum
import fnmatch
import inspect
import logging
import os
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
import yaml

from tokenweir.util.errors import StartupError, suggest
from tokenweir.util.units import UNITS, Mebibytes, Seconds, Tokens, quantity

log = logging.getLogger("tokenweir")
T = TypeVar("T")
#: The name of one of the config's `keys`, or a pattern such as `team-*` that matches one.
KeyName = Annotated[str, "key name"]
#: A path whose default is relative to the config file too, as a value in the file always is.
ConfigPath = Annotated[Path, "config path"]
VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
COLLECTIONS: dict[Any, type] = {
    list: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    collections.abc.Sequence: list,
}
MAPPINGS = (dict, collections.abc.Mapping)
_WORDS: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number"}
_WORDS |= {Seconds: "a time, such as 30, 90s or 10m", Mebibytes: "a size, such as 64 or 1GiB"}
_WORDS |= {Tokens: "a number of tokens, such as 4096 or 32k"}
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}
_BOUNDS |= {"multiple_of": "a multiple of"}
_MAX_DEPTH = 64


class _WrongType(StartupError):
    """The value itself is of another kind, so another member of a union may fit."""


@dataclass(frozen=True)
class Node:
    """A value in a YAML document, not yet given a type."""

    node: yaml.Node
    #: None for settings that come from the command line.
    file: Path | None
    keys: tuple[str, ...] = ()
    #: The whole document, unless this is it.
    root: "Node | None" = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, source: bytes, file: Path | None = None) -> Self:
        try:
            node = yaml.compose(source, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            # Not the error's own text, which quotes the line: that may hold a key.
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, [error.context, error.problem]))
            if "'\\t'" in problem:
                problem = "a tab; YAML takes only spaces"
            elif "got '{'" in problem:
                problem += '; inside {} or [], put "${NAME}" in quotes'
            raise StartupError(f"{file}:{line}: not valid YAML: {problem}") from None
        except yaml.reader.ReaderError as error:
            raise StartupError(f"{file}: not UTF-8 text: {error.reason}") from None
        return cls(node or yaml.MappingNode("tag:yaml.org,2002:map", []), file)

    @property
    def folder(self) -> Path:
        """What relative paths are relative to."""
        return self.file.absolute().parent if self.file else Path.cwd()

    @property
    def is_null(self) -> bool:
        return self.node.tag == "tag:yaml.org,2002:null"

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_text(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.is_null

    def emptied(self) -> "Node":
        """A mapping with no keys, at this setting's place in the file."""
        node = yaml.MappingNode("tag:yaml.org,2002:map", [], self.node.start_mark)
        return Node(node, self.file, self.keys, self.root)

    def error(self, problem: str, kind: type[StartupError] = StartupError) -> StartupError:
        if self.file is None:
            return kind(problem)
        line = self.node.start_mark.line + 1 if self.node.start_mark else 1
        key = "".join(self.keys).removeprefix(".")
        return kind(f"{self.file}:{line}: {key + ': ' if key else ''}{problem}")

    def members(self) -> dict[str, tuple["Node", "Node"]]:
        """Each key of a mapping, with the key and its value as settings."""
        if self.is_null:
            return {}
        if not self.is_mapping:
            if isinstance(self.node, yaml.ScalarNode) and re.match(r"\w+:[^ /]", self.node.value):
                raise self.error("put a space after the colon", _WrongType)
            raise self._expected("keys with values")
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for key_node, value_node in self.node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._child(key_node, "").error("a key must be plain text")
            name = key_node.value
            if _is_run_together(key_node, value_node):
                # What follows the colon may be a secret.
                named = self._child(key_node, f".{name.partition(':')[0]}")
                raise named.error("put a space after the colon")
            key, value = self._child(key_node, f".{name}"), self._child(value_node, f".{name}")
            if key_node.tag == "tag:yaml.org,2002:merge":
                for source in value.items():
                    merged = source.members() | merged
            elif name in own:
                first = own[name][0].node.start_mark.line + 1
                raise key.error(f"this key is already set on line {first}; keep one of them")
            else:
                own[name] = (key, value)
        return merged | own

    def items(self) -> list["Node"]:
        """The items of a list. A single value stands for a list of one."""
        if not isinstance(self.node, yaml.SequenceNode):
            return [] if self.is_null else [self]
        return [self._child(node, f"[{index}]") for index, node in enumerate(self.node.value)]

    def build(self, factory: Callable[..., T]) -> T:
        """Call `factory` with this mapping's keys as arguments, each read as it is annotated."""
        parameters = options_of(factory)
        arguments = {}
        for name, (key, value) in self.members().items():
            if name not in parameters:
                hint = suggest(name, parameters) if parameters else "there are no options here"
                raise key.error(f"unknown key; {hint}")
            parameter = parameters[name]
            # A key left empty means its default.
            if not value.is_null or parameter.default is parameter.empty:
                arguments[name] = value.read(parameter.annotation)
        for name, parameter in parameters.items():
            if name not in arguments and parameter.default is parameter.empty:
                raise self.error(
                    f"{name} is missing; give it {type_in_words(parameter.annotation)}"
                )
            if name not in arguments and parameter.annotation == ConfigPath:
                arguments[name] = self.folder / Path(parameter.default).expanduser()
        try:
            return factory(**arguments)
        except ValueError as error:
            # A message that starts with a key is about that key, and gets its line.
            name, _, problem = str(error).partition(": ")
            if name in self.members():
                raise self.members()[name][0].error(problem) from error
            raise self.error(str(error)) from error

    def read(self, wanted: Any) -> Any:
        kind, arguments = kind_of(wanted), typing.get_args(wanted)
        if kind is Node:
            return self
        if kind in (Any, object, inspect.Parameter.empty):
            return self._read_untyped()
        if kind in (typing.Union, types.UnionType):
            return self._read_union(wanted)
        if kind in COLLECTIONS:
            if self.is_mapping and not (arguments and _takes_mapping(arguments[0])):
                raise self._expected(type_in_words(wanted))
            item_type = arguments[0] if arguments else Any
            return COLLECTIONS[kind](item.read(item_type) for item in self.items())
        if kind in MAPPINGS:
            key_type, value_type = arguments or (str, Any)
            pairs = self.members().values()
            return {key.read(key_type): value.read(value_type) for key, value in pairs}
        if dataclasses.is_dataclass(kind):
            if hasattr(wanted, "from_text") and self.is_text:
                try:
                    return wanted.from_text(self._text())
                except ValueError as error:
                    raise self.error(str(error)) from None
            return self.build(wanted)
        if not self.is_text:
            raise self._expected(type_in_words(wanted))
        return self._read_scalar(kind, wanted)

    def _read_scalar(self, kind: Any, wanted: Any) -> Any:
        text = self._text()
        if choices := choices_in(wanted):
            spellings = {letters_of(name): choice for name, choice in choices.items()}
            # To other YAML readers, `off` and `false` are the same.
            if "off" in spellings:
                spellings = dict.fromkeys(("false", "no"), spellings["off"]) | spellings
            if text not in choices and letters_of(text) not in spellings:
                raise self._expected(type_in_words(wanted), f"; {suggest(text, choices)}")
            return choices[text] if text in choices else spellings[letters_of(text)]
        if kind is str:
            return text
        if kind == KeyName:
            return self._key_name(text)
        if kind in (Path, ConfigPath):
            return self.folder / Path(text).expanduser()
        if kind is re.Pattern:
            try:
                return re.compile(text)
            except re.error as error:
                raise self.error(f"not a regular expression: {error}") from None
        if kind not in _WORDS:
            raise self.error(f"an option cannot have the type {inspect.formatannotation(wanted)}")
        if kind is bool and text.lower() in BOOLEANS:
            return BOOLEANS[text.lower()]
        number = None if kind is bool else _number(text)
        if kind in UNITS:
            number = quantity(text, kind) if number is None else number
            kind = typing.get_args(kind)[0]
        if number is not None and (kind is float or number % 1 == 0):
            return self._in_range(kind(number), wanted)
        raise self._expected(type_in_words(wanted))

    def _key_name(self, text: str) -> str:
        """A config without `keys` may have a plugin that names its clients, so any name will do."""
        top = (self.root or self).members()
        if "keys" in top and top["keys"][1].is_mapping:
            names = list(top["keys"][1].members())
            if text not in names and not fnmatch.filter(names, text):
                # Not an error: the reload that revokes a key must not fail for what still names it.
                log.warning("%s", self.error(f"`keys` has no such key; {suggest(text, names)}"))
        return text

    def _in_range(self, number: float, wanted: Any) -> float:
        if (meta := range_of(wanted)) is None:
            return number
        try:
            msgspec.convert(number, wanted)
        except msgspec.ValidationError:
            bounds = {words: getattr(meta, name) for name, words in _BOUNDS.items()}
            rule = " and ".join(f"{words} {at}" for words, at in bounds.items() if at is not None)
            unit = " seconds" if kind_of(wanted) == Seconds else ""
            hint = f"; {meta.description}" if meta.description else ""
            raise self.error(f"must be {rule}{unit}, got {number:g}{hint}") from None
        return number

    def _read_union(self, wanted: Any) -> Any:
        members = [member for member in typing.get_args(wanted) if member is not types.NoneType]
        if self.is_null and types.NoneType in typing.get_args(wanted):
            return None
        if len(members) == 1:
            return self.read(members[0])
        # Any scalar reads as text, so text goes last unless the value was quoted.
        if not getattr(self.node, "style", None):
            members.sort(key=lambda member: member is str)
        for member in members:
            try:
                return self.read(member)
            except _WrongType as error:
                if self.is_mapping and _takes_mapping(member):
                    raise error
        raise self._expected(type_in_words(wanted))

    def _read_untyped(self) -> Any:
        if self.is_mapping:
            return {name: value._read_untyped() for name, (_, value) in self.members().items()}
        if isinstance(self.node, yaml.SequenceNode):
            return [item._read_untyped() for item in self.items()]
        if self.is_null:
            return None
        text = self._text()
        if getattr(self.node, "style", None):
            return text
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        number = None if re.match(r"0\d", text) else _number(text)
        return text if number is None else number

    def _text(self) -> str:
        def expand(variable: re.Match[str]) -> str:
            escaped, name, default = variable.groups()
            if escaped:
                return variable[0][1:]
            value = os.environ.get(name) if default is None else os.environ.get(name) or default
            if value is None:
                raise self.error(f"the environment variable {name} is not set")
            return value

        return VARIABLE.sub(expand, self.node.value)

    def _child(self, node: yaml.Node, key: str) -> "Node":
        if len(self.keys) > _MAX_DEPTH:
            raise StartupError(f"{self.file}: nested too deeply; does an alias contain itself?")
        return Node(node, self.file, (*self.keys, key), self.root or self)

    def _expected(self, wanted: str, hint: str = "") -> StartupError:
        if isinstance(self.node, yaml.ScalarNode):
            # As typed, since the value of a ${NAME} may be a secret.
            got = "nothing" if self.is_null else repr(self.node.value)
        else:
            got = "keys with values" if self.is_mapping else "a list"
        return self.error(f"expected {wanted}, got {got}{hint}", _WrongType)


def options_of(factory: Callable[..., object]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(factory, eval_str=True).parameters
    return {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def kind_of(wanted: Any) -> Any:
    """`list` for `list[str]`. A type with a unit is a kind of its own."""
    if range_of(wanted):
        *marked, _ = typing.get_args(wanted)
        return typing.Annotated[*marked] if len(marked) > 1 else marked[0]
    origin = typing.get_origin(wanted)
    return wanted if origin in (None, typing.Annotated) else origin


def range_of(wanted: Any) -> msgspec.Meta | None:
    """The last part of a type such as `Annotated[int, Meta(ge=1)]`."""
    match typing.get_args(wanted):
        case (base, *_, msgspec.Meta() as meta) if base in (int, float):
            return meta
    return None


def type_in_words(wanted: Any) -> str:
    kind = kind_of(wanted)
    if choices := choices_in(wanted):
        return " or ".join(choices)
    if kind in (typing.Union, types.UnionType):
        members = [member for member in typing.get_args(wanted) if member is not types.NoneType]
        return " or ".join(dict.fromkeys(map(type_in_words, members)))
    if kind in COLLECTIONS:
        return "a list"
    if kind in MAPPINGS or (dataclasses.is_dataclass(kind) and kind is not Node):
        return "keys with values"
    texts = {str: "text", KeyName: "a key's name", re.Pattern: "a pattern"}
    return {**_WORDS, **texts, Path: "a path", ConfigPath: "a path"}.get(kind, "a value")


def _takes_mapping(wanted: Any) -> bool:
    kind = kind_of(wanted)
    if kind in (typing.Union, types.UnionType):
        return any(map(_takes_mapping, typing.get_args(wanted)))
    return kind is Any or kind in MAPPINGS or dataclasses.is_dataclass(kind)


def choices_in(wanted: Any) -> dict[str, Any]:
    if typing.get_origin(wanted) is Literal:
        return {str(choice): choice for choice in typing.get_args(wanted)}
    if isinstance(wanted, enum.EnumType):
        return {str(choice.value): choice for choice in typing.cast("type[enum.Enum]", wanted)}
    return {}


def letters_of(name: str) -> str:
    """So that `llama.cpp` is `llamacpp`, and `least-busy` is `least_busy`."""
    return re.sub(r"(?<=[a-z])[-_. ](?=[a-z])", "", name.lower())


def _number(text: str) -> int | float | None:
    if not NUMBER.fullmatch(text):
        return None
    digits = text.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else float(digits)


def _is_run_together(key: yaml.ScalarNode, value: yaml.Node) -> bool:
    """YAML reads `{a:b}` as the key `a:b`, with no colon or value after it."""
    after: Any = key.end_mark
    has_colon = after.buffer is None or after.buffer[after.pointer] == ":"
    return ":" in key.value and not key.style and value.value == "" and not has_colon
