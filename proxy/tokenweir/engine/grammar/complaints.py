"""Ask llguidance what it makes of a schema, which needs no vocabulary."""

import json
import re
from typing import Any

from llguidance import LLMatcher

UNSATISFIABLE = re.compile(r"Unsatisfiable schema: (?:required property '(.*)' is unsat)?")


def complaint_about(schema: dict[str, Any]) -> str:
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def has_no_value(schema: dict[str, Any]) -> bool:
    return bool(UNSATISFIABLE.match(complaint_about(schema)))
