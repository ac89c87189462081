"""The engine's process: `python -m tokenweir.engine SOCKET OPTIONS`.

It writes one line of JSON to stdout, with `device` and `context` once it is serving or with
`error`, and lives until its stdin closes.
"""

import asyncio
import gc
import json
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from tokenweir.config.engine import EngineOptions
from tokenweir.engine.vitals import Vitals
from tokenweir.process import child, eventloop, output
from tokenweir.util.errors import StartupError


def _serve(socket_path: str, options: EngineOptions, report: Callable[..., None]) -> NoReturn:
    """The main thread computes, and no other does.

    Each thread that computes gets an OpenMP team of its own, and with more team members than
    cores they all sleep at every barrier instead of spinning.
    """
    from tokenweir.engine.weights.download import gguf_for

    path = gguf_for(options.model, with_projector=options.mmproj == "auto")
    try:
        from tokenweir.engine.llama.model import Model
    except (ImportError, OSError, RuntimeError) as error:
        raise StartupError(f"llama-cpp-python does not load; build it anew: {error}") from None
    from tokenweir.engine.endpoints.embed import Embedder
    from tokenweir.engine.endpoints.generate import Generator
    from tokenweir.engine.endpoints.rerank import Reranker
    from tokenweir.engine.server import Api

    loop = eventloop.new()
    model = Model(path, options)
    if options.adapters and (model.ranks or model.embeds):
        raise StartupError("adapters: the engine applies them only to a model that generates text")
    service = (Reranker if model.ranks else Embedder if model.embeds else Generator)(model, loop)
    threading.Thread(target=loop.run_forever, name="http", daemon=True).start()
    asyncio.run_coroutine_threadsafe(Api(service).listen(socket_path), loop).result()
    gc.freeze()
    report(device=f"on {model.device}; {service.description}", context=service.layout.context)
    try:
        service.run()
    except BaseException:
        # The context's state is unknown now. The proxy reports the cut and starts a new engine.
        logging.getLogger("tokenweir").exception("The engine failed")
        output.flush()
        os._exit(1)


def main() -> None:
    socket_path, options = sys.argv[1], EngineOptions(**json.loads(sys.argv[2]))
    options.chat_template = options.chat_template and Path(options.chat_template)
    vitals, folder = Vitals(socket_path), os.path.dirname(socket_path)
    child.tie_to_parent(vitals.is_well, lambda: shutil.rmtree(folder, ignore_errors=True))
    # Libraries print too, so the report gets a copy of stdout and they get stderr.
    to_proxy = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    output.set_up()
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("tokenweir").setLevel(logging.INFO)
    logging.getLogger("gguf").setLevel(logging.ERROR)
    # By default, a thread spins for milliseconds while it waits for one that has lost its core.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # The computing thread takes the GIL back after each step; do not keep it waiting.
    sys.setswitchinterval(0.0005)

    def report(**fields: object) -> None:
        vitals.is_serving = "device" in fields
        print(json.dumps(fields), file=to_proxy, flush=True)

    try:
        _serve(socket_path, options, report)
    except (StartupError, OSError) as error:
        report(error=str(error))
        os._exit(1)


main()
