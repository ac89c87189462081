"""jsonschema decides and explains. jsonschema-rs, far faster, lets what is valid by first."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import jsonschema_rs

from tokenweir_plugins.validate.keywords import Schema

_SLICE = 256


class SchemaCheck:
    def __init__(self, option: str, schema: Schema) -> None:
        self._schema = schema
        self._member_checks: dict[int, SchemaCheck] = {}
        try:
            self._fast = jsonschema_rs.validator_for(
                schema, retriever=_never_fetch, validate_formats=False
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            problem = str(error).partition("\n")[0]
            raise ValueError(f"{option}: not a usable JSON Schema: {problem}") from None

    def surely_accepts(self, value: Any) -> bool:
        try:
            return self._fast.is_valid(value)
        except ValueError:  # It cannot read a lone surrogate, for one.
            return False

    def decide(self, body: dict[str, Any]) -> None:
        """Raise a Reject if the body is invalid."""
        from tokenweir_plugins.validate.messages import refusal

        if (error := next(self._judge.iter_errors(body), None)) is not None:
            raise refusal(error)

    @functools.cached_property
    def _judge(self) -> Any:
        # Imported on first need, which takes a tenth of a second off start-up.
        import referencing
        from jsonschema import validators

        kind = validators.validator_for(self._schema)
        # A part of a schema that has references, or another draft's meaning, cannot stand alone.
        if not _has_key(self._schema, {"$ref", "$dynamicRef", "$schema"}):
            keywords = {
                name: functools.partial(self._check_members, kind.VALIDATORS[name], container)
                for name, container in (("items", list), ("additionalProperties", dict))
            }
            kind = validators.extend(kind, keywords)  # type: ignore[no-untyped-call]
        return kind(self._schema, registry=referencing.Registry())

    def _check_members(
        self, usual: Any, container: Any, judge: Any, rule: Any, value: Any, schema: Schema
    ) -> Iterator[Any]:
        """One rule for every member. Only the slices that may be invalid are walked in Python."""
        applies_to_all = not schema.keys() & {"prefixItems", "properties", "patternProperties"}
        if not (applies_to_all and isinstance(rule, dict) and isinstance(value, container)):
            yield from usual(judge, rule, value, schema)
            return
        if id(rule) not in self._member_checks:
            self._member_checks[id(rule)] = SchemaCheck("schema", {"items": rule})
        accepts = self._member_checks[id(rule)].surely_accepts
        pairs = iter(value.items()) if isinstance(value, dict) else enumerate(value)
        while members := dict(itertools.islice(pairs, _SLICE)):
            if not accepts(list(members.values())):
                for key, member in members.items():
                    if not accepts([member]):
                        yield from judge.descend(member, rule, path=key)


def _has_key(value: Any, keys: set[str]) -> bool:
    """At any depth."""
    if isinstance(value, dict):
        return bool(keys & value.keys()) or _has_key(list(value.values()), keys)
    return isinstance(value, list) and any(_has_key(each, keys) for each in value)


def _never_fetch(uri: str) -> NoReturn:
    raise ValueError("a $ref is never fetched; put what it names under $defs")
