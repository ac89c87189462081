"""The docs name everything that there is, and what they show works."""

import ast
import dataclasses
import inspect
import re
import shutil
import tomllib
from pathlib import Path

import aiohttp
import pytest
import yaml

import tokenweir
from tokenweir import testing
from tokenweir.config import model, plugins
from tokenweir.config.engine import EngineOptions
from tokenweir.config.keys import Key
from tokenweir.config.load import FileKeys, RouteKeys, load_config
from tokenweir.config.mock import MockOptions
from tokenweir.config.typed_yaml import options_of
from tokenweir.plugin_host import hookspecs
from tokenweir.telemetry.metrics import PREFIX, Metrics

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


BUILT_INS = [name for name, point in plugins.installed().items() if plugins._is_built_in(point)]
# These two examples need each other.
LIFE = ("on_startup", "on_shutdown")
# The tutorial's configs need its plugin, and test_tutorial.py serves them.
SAMPLES = [
    each for name, page in PAGES.items() if name != "tutorial.md" for each in blocks("yaml", page)
]


def undocumented(names, page):
    return [name for name in names if not re.search(rf"`@?{name}[`(]", page)]


def section(heading, page):
    _, found, rest = PAGES[page].partition(f"\n## {heading}\n")
    assert found, f"{page} has no heading {heading}"
    return rest.split("\n## ")[0]


def members(*kinds):
    fields = [each.name for kind in kinds for each in dataclasses.fields(kind)]
    return [name for name in fields + [n for k in kinds for n in vars(k)] if name[0] != "_"]


def test_the_plugin_api_is_documented():
    kinds = (tokenweir.Exchange, tokenweir.Stats, tokenweir.Backend, tokenweir.Text)
    names = [*tokenweir.__all__, *members(*kinds), *options_of(tokenweir.Rewrite)]
    pages = ("plugins.md", "plugin-api.md", "rewriting.md")
    assert not undocumented(names, "".join(PAGES[page] for page in pages))


def test_the_test_kit_is_documented():
    names = [*testing.__all__, *members(testing.Result), *options_of(MockOptions)]
    assert not undocumented(names, PAGES["testing.md"])


@pytest.mark.parametrize("hook", hookspecs.HOOKS)
def test_each_hook_has_its_signature_and_an_example_that_runs(hook):
    arguments = ", ".join(inspect.signature(getattr(hookspecs, hook)).parameters)
    (example,) = blocks("python", section(f"`{hook}({arguments})`", "hooks.md"))
    assert f"def {hook}(" in example
    body = {}
    for each in blocks("python", PAGES["hooks.md"]) if hook in LIFE else [example]:
        exec(
            each, {n: getattr(tokenweir, n) for n in tokenweir.__all__} | {"aiohttp": aiohttp}, body
        )
    with testing.Rig(type("Example", (), body)) as rig:
        assert [rig.send(stream=each).text for each in (False, True)] == ["Hello"] * 2


@pytest.mark.parametrize("name", BUILT_INS)
def test_each_built_in_is_documented(name):
    plugin = plugins.installed()[name].load()
    link = re.search(rf"\| \[`{name}`\]\((.+?)\)", PAGES["built-ins.md"])[1]
    text = section(name, "built-ins.md") if link == f"#{name}" else PAGES[link]
    series = re.findall(r'(?:counter|gauge|histogram)\(\s*"(\w+)"', inspect.getsource(plugin))
    assert not undocumented([*options_of(plugin), *series], text)


def test_each_key_and_series_is_documented():
    kinds = (FileKeys, RouteKeys, model.UpstreamOptions, model.Timeouts)
    keys = [key for kind in (*kinds, model.Listen, Key) for key in options_of(kind)]
    series = re.findall(rf"# TYPE {PREFIX}(\w+)", Metrics().render().decode())
    series = [name for name in series if not name.endswith("_created")]
    assert not undocumented(keys + series, "".join(PAGES.values()))
    assert not undocumented(options_of(EngineOptions), "".join(PAGES.values()))


def test_each_example_is_listed():
    listed = re.findall(r"\(\.\./examples/(.+?)\)", section("Examples", "plugins.md"))
    assert sorted(listed) == sorted(path.name for path in EXAMPLES.glob("*.py"))


def anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page)
    headings = re.findall(r"(?m)^#+ (.+)", prose)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name
)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target.read_text()), f"{file}#{anchor}"


def test_the_readme_links_to_each_page():
    unlisted = [name for name in PAGES if f"(docs/{name})" not in PAGES["README.md"]]
    assert unlisted == ["README.md"]


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_config_sample_loads(sample, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", sample):
        monkeypatch.setenv(name, f"a-long-enough-value-of-{name}")
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "sample.yaml").write_text(sample)
    upstream = None if "backends" in yaml.safe_load(sample) else "localhost:1"
    assert load_config(tmp_path / "sample.yaml", upstream=upstream).backends


def test_the_sample_tests_pass():
    exec(blocks("python", PAGES["testing.md"])[0], defined := {})
    assert [test() for name, test in defined.items() if name.startswith("test_")]


def test_the_sample_rewrite_works():
    exec(blocks("python", PAGES["rewriting.md"])[0], defined := {})
    assert testing.assert_same_at_every_split(defined["Metric"], "Go 10 miles.").text == "Go 16 km."


@pytest.mark.parametrize(
    ("page", "file"), [("README.md", "shout.py"), ("plugins.md", "cap_tokens.py")]
)
def test_the_plugins_shown_are_the_examples(page, file):
    shown = ast.parse(blocks("python", PAGES[page])[0])
    assert ast.dump(shown) == ast.dump(ast.parse((EXAMPLES / file).read_text()))


# The tutorial's paths are in the reader's own project.
@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"tutorial.md"}))
def test_the_source_paths_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", PAGES[page])
    roots = (ROOT, ROOT / "proxy/tokenweir")
    assert not [path for path in paths if not any((root / path).exists() for root in roots)]


def test_the_folder_tree_is_in_the_order_that_the_linter_enforces():
    tree = blocks("text", PAGES["architecture.md"])[0]
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    for depth, contract in enumerate(linter["contracts"], 1):
        folder = ROOT / "proxy" / contract["containers"][0].replace(".", "/")
        names = [name for layer in contract["layers"] for name in layer.split(" | ")]
        shown = re.findall(rf"^ {{{2 * depth}}}(\w+)/", tree, re.MULTILINE)
        assert shown == [name for name in names if (folder / name).is_dir()]
