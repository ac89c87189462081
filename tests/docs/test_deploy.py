"""The files in deploy/ agree with the proxy and with each other."""

import asyncio
import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from harness import DONE, USAGE, chunk, completion, text
from tokenweir.config.load import load_config
from tokenweir.config.model import Timeouts

DEPLOY = Path(__file__).parents[2] / "deploy"
KUBERNETES = DEPLOY / "kubernetes"
SECRET = {"REDIS_PASSWORD": "r", "TEAM_A_KEY": "a", "METRICS_KEY": "m"}


def manifest(kind, name):
    files = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
    found = [each for file in files for each in yaml.safe_load_all((KUBERNETES / file).read_text())]
    return next(e["spec"] for e in found if (e["kind"], e["metadata"]["name"]) == (kind, name))


def pod(name):
    spec = manifest("Deployment", name)["template"]["spec"]
    return spec, spec["containers"][0]


@pytest.fixture
def config(monkeypatch):
    for name, value in (SECRET | {"no_proxy": "models"}).items():
        monkeypatch.setenv(name, value)
    return load_config(KUBERNETES / "config.yaml")


def test_the_config_loads_and_fits_the_services(config):
    config.check_exposure()
    assert config.listen.port == pod("tokenweir")[1]["ports"][0]["containerPort"]
    assert config.redis.endswith(f"@redis:{manifest('Service', 'redis')['ports'][0]['port']}")
    backend, service = config.backends["models"], manifest("Service", "models")
    assert backend.url == [f"http://models:{service['ports'][0]['port']}/v1"]
    assert backend.resolve and service["clusterIP"] == "None"


def test_pods_have_time_to_drain(config):
    for name, timeouts in (("tokenweir", config.timeouts), ("models", Timeouts())):
        spec, container = pod(name)
        _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
        assert spec["terminationGracePeriodSeconds"] > int(pause) + timeouts.shutdown


async def test_liveness_needs_the_proxy_but_no_key_or_backend(proxy, upstream):
    async def passes(url):
        _, flags, code = pod("tokenweir")[1]["livenessProbe"]["exec"]["command"]
        code = code.replace("8000", url.rpartition(":")[2])
        return await (await asyncio.create_subprocess_exec(sys.executable, flags, code)).wait() == 0

    client = await proxy(keys={"team": "secret"})
    await upstream.stop()
    assert (await client.get("/health")).status == 503
    assert await passes(client.url)
    assert not await passes(upstream.url)


async def test_the_dashboard_uses_only_series_and_labels_that_exist(proxy, upstream, new_upstream):
    busy = await new_upstream()
    busy.replies({"error": {"message": "busy"}}, 503)
    client = await proxy(
        backends={"a": {"url": busy.url}, "b": {"url": upstream.url, "max_concurrent": 1}},
        routes=[{"model": "m", "backend": "a", "fallback": ["b"]}],
        keys={"team": {"key": "secret", "all_metrics": True}},
    )
    client.session.headers["Authorization"] = "Bearer secret"
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 1}}
    upstream.streams(text("a"), text("b"), chunk({}, "stop", usage=usage), DONE)
    await client.stream()
    upstream.replies(completion(""))
    await client.chat()
    await client.chat(temperature=9)
    labels = {
        sample.name: {*sample.labels, "job", "instance"}
        for family in text_string_to_metric_families((await client.get("/metrics")).body.decode())
        for sample in family.samples
    }

    dashboard = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
    variables = dashboard["templating"]["list"]
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries = [f"{target['expr']} {target['legendFormat']}" for target in targets]
    queries += [each["query"] for each in variables if each["type"] == "query"]
    for query in queries:
        # In a matcher, a grouping, a legend or label_values().
        places = re.findall(r"(\w+)=~?\"|by \(([^)]+)\)|{{(\w+)}}|, (\w+)\)$", query)
        used = set(re.findall(r"\w+", " ".join(map(" ".join, places))))
        names = re.findall(r"tokenweir_\w+", query)
        assert used and names, query
        for name in names:
            assert used <= labels[name], query
        assert set(re.findall(r"\$(?!__)(\w+)", query)) <= {each["name"] for each in variables}
