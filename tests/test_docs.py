"""The docs name everything that there is, and what they show works."""

import ast
import dataclasses
import re
import shutil
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest

import tokenweir
from harness import CHAT, DONE, FINISH, REQUEST, text
from tokenweir import config, hooks, loader
from tokenweir.engine.options import EngineOptions
from tokenweir.metrics import PREFIX, Metrics
from tokenweir.settings import options_of

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def undocumented(names, page):
    return [name for name in names if not re.search(rf"`@?{name}[`(]", page)]


def test_the_plugin_api_is_documented():
    fields = dataclasses.fields(tokenweir.Exchange) + dataclasses.fields(tokenweir.Stats)
    public = [field.name for field in fields if not field.name.startswith("_")]
    assert not undocumented([*hooks.HOOKS, *tokenweir.__all__, *public], PAGES["plugins.md"])


@pytest.mark.parametrize("name", loader.DEFAULTS)
def test_each_built_in_is_documented(name):
    section = PAGES["built-ins.md"].split(f"\n## {name}\n")[1].split("\n## ")[0]
    assert not undocumented(options_of(loader.installed()[name].load()), section)


def test_each_key_and_series_is_documented():
    kinds = (config._FileKeys, config._RouteKeys, config.UpstreamOptions, config.Timeouts)
    keys = [key for kind in kinds for key in options_of(kind)]
    series = re.findall(rf"# TYPE {PREFIX}(\w+)", generate_latest(Metrics().registry).decode())
    assert not undocumented(keys + series, PAGES["configuration.md"])
    assert not undocumented(options_of(EngineOptions), PAGES["engine.md"])


@pytest.mark.parametrize(
    "sample", [each for page in PAGES.values() for each in blocks("yaml", page)]
)
def test_each_config_sample_loads(sample, tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTER_KEY", "k")
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "sample.yaml").write_text(sample)
    upstream = None if "backends" in yaml.safe_load(sample) else "localhost:1"
    assert config.load_config(tmp_path / "sample.yaml", upstream=upstream).backends


@pytest.mark.parametrize(
    ("page", "file"), [("README.md", "shout.py"), ("plugins.md", "cap_tokens.py")]
)
def test_the_plugins_shown_are_the_examples(page, file):
    shown = ast.parse(blocks("python", PAGES[page])[0])
    assert ast.dump(shown) == ast.dump(ast.parse((EXAMPLES / file).read_text()))


async def test_the_examples_work_together(proxy, upstream):
    client = await proxy(
        [
            "defaults",
            str(EXAMPLES / "shout.py"),
            {f"{EXAMPLES}/cap_tokens.py:CapTokens": {"limit": 20}},
            {str(EXAMPLES / "team_usage.py"): {"teams": ["red"]}},
        ]
    )
    upstream.streams(b": hello\n\n", text("quiet"), FINISH, DONE)
    assert (await client.stream()).status == 403
    result = await client.post(CHAT, REQUEST | {"stream": True}, headers={"X-Team": "red"})
    assert (result.text, upstream.last.json["max_tokens"]) == ("QUIET", 20)
    assert await client.series("team_output_tokens_total", team="red") == 1
