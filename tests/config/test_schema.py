"""The JSON Schema agrees with the loader."""

import json
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import jsonschema_rs
import pytest
import yaml

from servers import TOKENWEIR
from tokenweir.config.load import config_from
from tokenweir.config.schema import config_schema
from tokenweir.util.errors import StartupError

ROOT = Path(__file__).parents[2]
SCHEMA = config_schema()
SAMPLES = [
    sample
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    for sample in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
]
BACKEND = "backends: {a: {url: 'http://localhost:1'}}\n"


def is_valid(source, schema=SCHEMA):
    """The second validator does not use Python's regular expressions, as editors do not."""
    document = json.loads(json.dumps(yaml.safe_load(source)))
    verdict = jsonschema.Draft7Validator(schema).is_valid(document)
    assert jsonschema_rs.is_valid(schema, document) == verdict
    return verdict


def with_backend(source):
    return source if source.startswith("backends") else BACKEND + source


@pytest.mark.parametrize("sample", [(ROOT / "config.example.yaml").read_text(), "", *SAMPLES])
def test_each_sample_is_valid(sample):
    assert is_valid(sample)


@pytest.mark.parametrize(
    "source",
    [
        "listen:\ntimeouts:\nroutes:\nplugins:\ncors:\nworkers:",
        "listen: {port: '${PORT:-80}', host: null, allow_anonymous: 'Yes'}",
        "listen: {port: '8000'}\ntimeouts: {idle: 6e2, connect: 1_0}\nworkers: 1.0",
        "access_log: off",
        "access_log: JSON",
        "access_log: ${FORM:-text}",
        "backends: {a: {url: [h, i], api_key: 0123, models: no, dialect: vLLM}}",
        "backends: {a: &a {url: h, max_concurrent: 1}, b: {<<: *a, retries: 0}}",
        "backends: {a: {mock: yes, reply: 42}}",
        "backends: {a: {model: 'hf:a/b', gpu_layers: 3, flash_attention: auto, gpu_split: 1}}",
        "routes: {model: 4, backend: a, fallback: {backend: a}, without: validate, plugins: cache}",
        "routes: [{model: [a, b], backend: a, fallback: [a, {backend: a, upstream_model: m}]}]",
        "keys: {a: sk-a, b: [sk-b, sk-c], c: {key: 123, models: m}}",
        "plugins: defaults",
        "plugins: {redact: {patterns: a}}",
        "plugins: [{defaults: }, {validate: }, {filter_fields: {keep: {chat: id}, drop: usage}}]",
        "plugins: [tokenweir_plugins.cache, {'tokenweir_plugins.cache:Cache': {ttl: 1}}]",
    ],
)
def test_what_loads_is_valid(source):
    config_from(with_backend(source).encode())
    assert is_valid(with_backend(source))


@pytest.mark.parametrize(
    "source",
    [
        "plugin: []",
        "listen: [8000]",
        "listen: {port: eighty}",
        "listen: {port: 80.5}",
        "listen: {port: true}",
        "workers: 0",
        "timeouts: {idle: 0}",
        "keys: {a: {key: sk-a, max_concurrent: 0}}",
        "backends: {a: {model: 'hf:a/b', slots: 121}}",
        "access_log: loud",
        "backends: [{url: h}]",
        "backends: {a: 'http://h'}",
        "backends: {a: {api_key: k}}",
        "backends: {a: {url: h, model: 'hf:a/b'}}",
        "backends: {a: {url: h, gpu_layers: 1}}",
        "backends: {a: {url: h, dialect: vlm}}",
        "backends: {a: {url: {host: h}}}",
        "routes: [{model: m}]",
        "routes: [{model: m, backend: [a]}]",
        "routes: [{model: m, backend: a, fallback: [{model: m}]}]",
        "routes: [{model: m, backend: a, plugins: [{cache: {ttl: long}}]}]",
        "keys: [sk-a]",
        "keys: {a: {models: m}}",
        "plugins: [redact]",
        "plugins: [{validate: null, strict: true}]",
        "plugins: [{validate: {strikt: true}}]",
        "plugins: [{defaults: {strict: true}}]",
        "plugins: [{metric_comments: always}]",
        "plugins: [{filter_fields: {keep: {chatt: id}}}]",
    ],
)
def test_the_usual_mistakes_are_not(source):
    with pytest.raises(StartupError):
        config_from(with_backend(source).encode())
    assert not is_valid(with_backend(source))


def test_the_command_includes_the_options_of_installed_plugins(tmp_path):
    (tmp_path / "trees.py").write_text(
        "from dataclasses import dataclass, field\n"
        "from tokenweir import hookimpl\n"
        "@dataclass\n"
        "class Node:\n"
        "    children: 'list[Node]' = field(default_factory=list)\n"
        "@dataclass\n"
        "class Trees:\n"
        "    #: Where it\n"
        "    #: starts.\n"
        "    root: Node  #: Not a description.\n"
        "    depth: int = 1\n"
        "    @hookimpl\n"
        "    def on_finish(self): pass\n"
    )
    (info := tmp_path / "trees-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: trees\nVersion: 1.0")
    (info / "entry_points.txt").write_text("[tokenweir]\ntrees = trees\nbroken = gone")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*TOKENWEIR, "schema"], env=environment, capture_output=True, text=True)
    jsonschema.Draft7Validator.check_schema(schema := json.loads(done.stdout))
    assert is_valid("plugins: [trees: {root: {children: [{children: []}]}}]", schema)
    assert not is_valid("plugins: [trees: {root: {children: [{child: []}]}}]", schema)
    assert '"description": "Where it starts."' in done.stdout
    assert "Not a description" not in done.stdout
    assert "Plugin broken does not load" in done.stderr
