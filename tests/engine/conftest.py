import pytest

from harness import client_for
from odd_models import write_odd_model
from servers import TOKENWEIR, started
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.grammar import validation
from tokenweir.engine.llama.model import Model


@pytest.fixture(scope="module")
def server(request):
    """The command, serving the module's `SERVED_MODEL`, or else a tiny random one."""
    served = getattr(request.module, "SERVED_MODEL", None) or request.getfixturevalue("random_gguf")
    with started(*TOKENWEIR, "serve", "--model", served) as running:
        yield running


@pytest.fixture
async def client(server):
    async with client_for(server.url) as opened:
        yield opened


@pytest.fixture(scope="session")
def attention_gguf(tmp_path_factory):
    return write_odd_model("attention", tmp_path_factory.mktemp("model") / "model.gguf")


@pytest.fixture(scope="module")
def model(attention_gguf):
    return Model(attention_gguf, EngineOptions("", kv_type="f32", threads=1))


@pytest.fixture(scope="module", autouse=True)
def no_validator_is_left():
    """Other tests take every child of this process for an engine."""
    yield
    validation._end_idle()
