"""`tokenweir probe --upstream` on a real llama-server."""

import re
import subprocess

import pytest

from servers import TOKENWEIR

pytestmark = pytest.mark.model


def test_it_reports_what_llama_server_is_known_to_do(llama_server):
    command = [*TOKENWEIR, "probe", "--upstream", llama_server.url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "model m, dialect llamacpp" in output
    honoured = ["chat", "completions", "responses", "messages", "streamed usage", "JSON Schema"]
    for name in [*honoured, "prefix cache", "stop on hang-up"]:
        assert re.search(rf"^  {name} +yes", output, re.MULTILINE), output
    assert re.search(r"embeddings +no .*--embeddings", output)
    assert f"url: {llama_server.url}\n    max_concurrent: 4" in output
