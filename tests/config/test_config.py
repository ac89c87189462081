"""Config files as people type them, and the messages for their mistakes."""

import operator
import re

import pytest

from tokenweir.config.load import config_from, load_config
from tokenweir.config.model import Listen
from tokenweir.config.plugins import DEFAULTS
from tokenweir.util.errors import StartupError

BACKEND = "backends:\n  up:\n    url: http://localhost:8001\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        path = tmp_path / "c.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path)

    return write_and_load


def names(config):
    return tuple(plugin.name for plugin in config.chain.plugins)


@pytest.mark.parametrize(
    ("plugins", "expected"),
    [
        ("", DEFAULTS),
        ("plugins:", DEFAULTS),
        ("plugins: []", ()),
        ("plugins: [defaults, validate]", (*DEFAULTS, "validate")),
        ("plugins:\n- validate:\n- trim_empty: {}", ("validate", "trim_empty")),
        ("plugins: [tokenweir_plugins.trim_empty]", ("tokenweir_plugins.trim_empty",)),
    ],
)
def test_the_chain(load, plugins, expected):
    assert names(load(BACKEND + plugins)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    config = load(f"# café\n{BACKEND}".replace("\n", "\r\n").encode(encoding))
    assert config.backends["up"].url == ["http://localhost:8001"]


def test_values_mean_what_their_key_needs(load, monkeypatch):
    monkeypatch.setenv("PORT", "9000")
    monkeypatch.setenv("KEY", "a: #b ${PORT}\n")
    config = load(
        """
        listen: {port: "${PORT}", host: "${UNSET_HERE:-localhost}"}
        timeouts: {idle: 6e2}
        backends:
          a: &common {url: localhost:8001, api_key: 0123, models: no, dialect: vLLM}
          b:
            <<: *common
            api_key: ${KEY}
        plugins: [{validate: {strict: "false"}}]
        """
    )
    assert (config.listen.host, config.listen.port, config.timeouts.idle) == (
        "localhost",
        9000,
        600,
    )
    assert [each.api_key for each in config.backends.values()] == ["0123", "a: #b ${PORT}"]
    assert (config.backends["b"].models, config.backends["b"].dialect) == (["no"], "vllm")
    assert config.chain.plugins[0].instance.strict is False


def test_options_follow_the_plugins_own_types(load, plugin, tmp_path):
    plugin("""
        import re, pathlib, typing
        @dataclass
        class Rule:
            pattern: re.Pattern[str]
            weight: float = 1
        class Typed:
            def __init__(self, rules: "list[Rule]", log: pathlib.Path, size: int | str, any=None):
                self.options = rules, log, size, any
            @hookimpl
            def on_request(self): pass
    """)
    options = "{rules: [{pattern: a+, weight: 2}], log: x.log, size: 5, any: [1.5, no, true, '1']}"
    (entry,) = load(f"{BACKEND}plugins:\n- ./plugin0.py: {options}").chain.plugins
    (rule,), *others = entry.instance.options
    assert (rule.pattern, rule.weight) == (re.compile("a+"), 2.0)
    assert others == [tmp_path / "x.log", 5, [1.5, "no", True, "1"]]


def test_only_a_config_paths_default_is_relative_to_the_file(load, plugin, tmp_path):
    plugin("""
        from pathlib import Path
        from tokenweir import ConfigPath
        @dataclass
        class Files:
            plain: Path = Path("a")
            beside: ConfigPath = Path("b")
            given: ConfigPath = Path("c")
            @hookimpl
            def on_request(self): pass
    """)
    (entry,) = load(f"{BACKEND}plugins:\n- ./plugin0.py: {{given: d}}").chain.plugins
    files = entry.instance
    assert (str(files.plain), files.beside, files.given) == ("a", tmp_path / "b", tmp_path / "d")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "c.yaml:1: no backends"),
        (BACKEND + "plugin: []", "c.yaml:4: plugin: unknown key; did you mean plugins?"),
        (
            BACKEND + "    apikey: a",
            "c.yaml:4: backends.up.apikey: unknown key; did you mean api_key?",
        ),
        (BACKEND + "    url: b", "c.yaml:4: backends.up.url: this key is already set on line 3"),
        (BACKEND + "    model: a", "backends.up: give either url"),
        (BACKEND + "    dialect: lamacpp", "got 'lamacpp'; did you mean llamacpp?"),
        (BACKEND + "    api_key: ${UNSET_HERE}", "environment variable UNSET_HERE is not set"),
        (BACKEND + "listen:\n  port: http", "c.yaml:5: listen.port: expected a whole number"),
        (BACKEND + "listen:\n  host: a\n  port: 70000", "c.yaml:6: listen.port: must be between"),
        (BACKEND + "listen:\n  port:\xa01", "line 5 has a no-break space"),
        (BACKEND + "listen:\n\tport: 1", "c.yaml:5: not valid YAML: a tab"),
        ("backends: {a: {url: ${URL}}}", 'put "${NAME}" in quotes'),
        ("backends: {a: {url: 'ftp://x'}}", "backends.a.url: not an http or https URL"),
        ("backends: {a: {model: missing.gguf}}", "backends.a.model: there is no model at /"),
        ("backends: {a: {model: 'hf:one'}}", "should be hf:OWNER/REPO"),
        ("backends: {a: {model: 'hf:a/b', gpu_layers: all}}", "expected a whole number or auto"),
        (BACKEND + "routes: [{model: a, backend: upp}]", "no backend upp; did you mean up?"),
        (BACKEND + "routes: [{model: a}]", "routes[0]: backend is missing"),
        (BACKEND + "routes: [{model: a, backend: up, without: [trim]}]", "the chain has no trim"),
        (BACKEND + "plugins: [validat]", "no plugin or module validat; did you mean validate?"),
        (BACKEND + "plugins: [./gone.py]", "c.yaml:4: plugins[0]: there is no file"),
        (
            BACKEND + "plugins:\n- validate:\n  strict: true",
            "c.yaml:5: plugins[0]: an entry names one",
        ),
        (BACKEND + "plugins:\n- validate:\n    strct: 1", "c.yaml:6: plugins[0].validate.strct"),
        (BACKEND + "plugins: [{validate: {limits: {temp: {}}}}]", "there is no field temp"),
        (BACKEND + "plugins: [{filter_fields: {keep: {chats: [a]}}}]", "did you mean chat?"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        BACKEND + "    api_key: 'top-secret\nlisten: [",
        "backends: {a: {url: 'http://127.0.0.1:1', api_key:top-secret}}",
        "backends:\n  a:\n    api_key:top-secret",
        BACKEND + "keys: {team:top-secret }",
    ],
)
def test_a_syntax_error_does_not_quote_a_key(load, text):
    with pytest.raises(StartupError) as raised:
        load(text)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "@hookimpl\ndef on_requets(): pass",
            "there is no hook on_requets; did you mean on_request?",
        ),
        ("@hookimpl\ndef on_request(request): pass", "no argument request; it takes (exchange)"),
        ("@hookimpl(wrapper=True)\ndef on_request(): yield", "on_request is a pluggy wrapper"),
        ("@hookimpl\ndef on_stream(events): yield", "must not be a plain generator"),
        ("class A:\n def on_request(self): pass", "on_request needs @hookimpl"),
        ("x = 1", "has no hooks"),
        ("import not_installed", "No module named 'not_installed'"),
        ("x = 1 / 0", "plugin0.py, line 5)"),
        ("def (", "SyntaxError"),
        ("class A:\n on_request = 1\nclass B(A): pass", "add :A or :B to choose one"),
        ("@dataclass\nclass A:\n n: int\n on_request = 1", "n is missing; give it a whole number"),
    ],
)
def test_a_faulty_plugin_stops_start_up(load, plugin, source, message):
    plugin(source)
    with pytest.raises(StartupError, match=rf"c\.yaml:4: plugins\[0\]: .*{re.escape(message)}"):
        load(BACKEND + "plugins: [plugin0.py]")


@pytest.mark.parametrize(
    ("typed", "setting", "value"),
    [
        ("listen: 0.0.0.0:8080", "listen", Listen("0.0.0.0", 8080)),
        ("listen: http://localhost:9/", "listen", Listen("localhost", 9)),
        ("listen: '[::]:8080'", "listen", Listen("::", 8080)),
        ("listen: 8080", "listen", Listen("127.0.0.1", 8080)),
        ("listen: 0.0.0.0", "listen", Listen("0.0.0.0", 8000)),
        ("timeouts: {idle: 10m}", "timeouts.idle", 600),
        ("timeouts: {idle: 1h 30min}", "timeouts.idle", 5400),
        ("timeouts: {connect: 250ms}", "timeouts.connect", 0.25),
        ("timeouts: {send: 90 seconds}", "timeouts.send", 90),
        ("max_body_mib: 1GiB", "max_body", 2**30),
        ("max_body_mib: 32 MB", "max_body", 32 * 2**20),
        ("access_log: false", "access_log", "off"),
    ],
)
def test_settings_as_people_type_them(typed, setting, value):
    config = config_from(typed.encode(), upstream="localhost:1")
    assert operator.attrgetter(setting)(config) == value


def test_backends_as_people_type_them():
    source = b"""backends:
      a: {url: a, dialect: llama.cpp, balance: Round-Robin, health_interval: 1m}
    """
    (a,) = config_from(source).backends.values()
    assert (a.dialect, a.balance, a.health_interval) == ("llamacpp", "round_robin", 60)


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("listen: :8080", "name the host too"),
        ("listen: localhost:99999", "between 0 and 65535"),
        ("listen: {host: 'localhost:80'}", "with no port"),
        ("timeouts: {idle: 10 moons}", "a time, such as"),
        ("max_body_mib: 10s", "a size, such as"),
        ("allowed_hosts: ['a b']", "is not a name"),
        ("backends: {a: {url: a, header: {A: b}}}", "did you mean headers"),
        ("backends: {a: {url: a, threads: 1}}", "for a backend with `model`"),
        ("backends: {a: {url: a, headers: {Host: b}}}", "sets Host itself"),
        ('backends: {a: {url: a, headers: {A: "b\\nC: d"}}}', "a header cannot"),
    ],
)
def test_what_cannot_be_read_one_way_names_its_cause(typed, problem):
    with pytest.raises(StartupError, match=problem):
        config_from(typed.encode(), upstream=None if "backends" in typed else "localhost:1")


@pytest.mark.parametrize(("limit", "mib"), [("max", 1024), (2**30, 256), (2**40, 1024)])
def test_the_memory_for_bodies_fits_a_container(limit, mib, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenweir.config.load._MEMORY_LIMIT", file := tmp_path / "memory.max")
    file.write_text(f"{limit}\n")
    assert config_from(b"workers: 2", upstream="localhost:1").body_memory == mib * 2**20


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("timeouts: {idle: 0s}", "timeouts.idle: must be more than 0 seconds, got 0"),
        ("max_body_mib: -1.5", "max_body_mib: must be more than 0, got -1.5"),
        ("body_memory_mib: 0GiB", "body_memory_mib: must be more than 0, got 0"),
        ("workers: 0", "workers: must be at least 1, got 0"),
        ("max_loaded_models: 0", "max_loaded_models: must be at least 1, got 0"),
        (
            "keys: {a: {key: sk-a, tokens_per_minute: 0}}",
            "keys.a.tokens_per_minute: must be at least 1, got 0; leave it out for no limit",
        ),
        ("backends: {a: {url: h, retries: -1}}", "backends.a.retries: must be at least 0, got -1"),
        ("backends: {a: {url: h, max_queue: 1}}", "backends.a.max_queue: needs max_concurrent"),
        (
            "backends: {a: {model: 'hf:a/b', slots: 121}}",
            "backends.a.slots: must be at least 1 and at most 120, got 121",
        ),
        (
            "backends: {a: {model: 'hf:a/b', gpu_layers: -2}}",
            "backends.a.gpu_layers: must be at least -1, got -2",
        ),
    ],
)
def test_a_number_out_of_range(load, source, message):
    with pytest.raises(StartupError) as raised:
        load(source if source.startswith("backends") else f"{source}\n{BACKEND}")
    assert str(raised.value).endswith(f"c.yaml:1: {message}")
