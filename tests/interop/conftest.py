"""Real servers and clients. `make test-interop` installs them and runs these tests."""

from pathlib import Path

import pytest

from harness import client_for
from servers import TOKENWEIR, find_llama_server, started

HERE = Path(__file__).parent
TOOLS = HERE.parent.parent / ".tools"


def installed(program):
    if not (program and Path(program).exists()):
        pytest.fail(f"{program or 'llama-server'} is missing; `make test-interop` installs it")
    return program


@pytest.fixture(scope="session")
def tool():
    """The path of something under .tools."""
    return lambda path: installed(TOOLS / path)


@pytest.fixture(scope="session")
def model_folder():
    from huggingface_hub import snapshot_download

    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])


@pytest.fixture(scope="session")
def llama_server(request):
    command = installed(find_llama_server())
    model = request.getfixturevalue("small_gguf")
    options = ("-np", 4, "-c", 8192, "--metrics", "--chat-template-file", HERE / "tools.jinja")
    with started(command, "-m", model, "--alias", "m", *options) as server:
        yield server


@pytest.fixture(scope="module")
def in_front(server):
    """tokenweir with the default chain, before the module's `server`."""
    with started(*TOKENWEIR, "serve", "--upstream", server.url) as running:
        yield running


@pytest.fixture
async def client(in_front):
    async with client_for(in_front.url) as opened:
        yield opened


@pytest.fixture
async def direct(server):
    async with client_for(server.url) as opened:
        yield opened


@pytest.fixture
async def plain(proxy, server):
    return await proxy([], backend={"url": server.url})
