"""Time images and a LoRA adapter on the embedded engine, beside llama-server.

The model is the one that `make test-vision` converts. Every reply has the same length.
"""

import argparse
import base64
import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from engine import compare
from engine_loads import text, timed
from random_model import write_changed, write_random_adapter
from servers import TOKENWEIR, TOOLS, find_llama_server, started
from tokenweir.engine.llama.hardware import cpu_cores

SMALL, LARGE, SLOTS = (320, 80), (4000, 2000), 4
# Each server's last picture of each size, and the URL that needs llama-server's fields.
SEEN, LLAMA_SERVER = {}, set()


def picture(chance, size):
    """A photo's worth of detail, as a message's part."""
    image = Image.frombytes("RGB", (80, 40), chance.randbytes(9600)).resize(size)
    ImageDraw.Draw(image).ellipse((0, 0, size[1], size[1]), "red")
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


async def ask(session, url, content, tokens, adapter=False):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens}
    body |= {"ignore_eos": True, "model": "tuned" if adapter else "local"}
    if url in LLAMA_SERVER:
        body["lora"] = [{"id": 0, "scale": int(adapter)}]
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        reply = await response.json()
    if reply.get("usage", {}).get("completion_tokens") != tokens:
        raise RuntimeError(f"{url} did not give {tokens} tokens: {reply}")


async def image(session, url, chance, size, is_repeated):
    """Seconds. A repeated image was sent before, and comes with a new question."""
    question = {"type": "text", "text": text(chance, 8)}
    if not (is_repeated and (url, size) in SEEN):
        SEEN[url, size] = picture(chance, size)
    return await timed(ask(session, url, [SEEN[url, size], question], 8))


async def streams(session, url, chance, adapters, words):
    """Tokens a second."""
    calls = [ask(session, url, text(chance, words), 48, adapter) for adapter in adapters]
    return 48 * len(calls) / await timed(*calls)


def with_longest_side(projector, pixels, path):
    """A copy that scales images to another size. At its own 2048, one takes up to 17 tiles."""
    return write_changed(projector, path, {"clip.vision.preproc_image_size": lambda _: pixels})


def start_servers(stack, arguments):
    folder, model = Path(stack.enter_context(tempfile.TemporaryDirectory())), arguments.model
    projector = arguments.mmproj
    if arguments.side:
        projector = with_longest_side(projector, arguments.side, folder / "mmproj.gguf")
    adapter = write_random_adapter(model, folder / "tuned.gguf", rank=16, gain=0.1)
    local = {"model": str(model), "mmproj": str(projector), "adapters": {"tuned": str(adapter)}}
    config = folder / "config.yaml"
    config.write_text(json.dumps({"backends": {"local": local | {"slots": SLOTS}}}))
    servers = {"tokenweir": stack.enter_context(started(*TOKENWEIR, "serve", config))}
    if program := find_llama_server():
        flags = ("-m", model, "--mmproj", projector, "--lora", adapter, "-t", cpu_cores())
        flags += ("-c", 8192, "-np", SLOTS, "-kvu", "-ngl", 999)
        servers["llama-server"] = stack.enter_context(started(program, *flags))
        LLAMA_SERVER.add(servers["llama-server"].url)
    return servers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=TOOLS / "smolvlm/smolvlm.gguf")
    parser.add_argument("--mmproj", type=Path, default=TOOLS / "smolvlm/mmproj-smolvlm.gguf")
    parser.add_argument("--side", type=int, default=1024, help="0 keeps the projector's own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=10, help="seconds a load and server")
    parser.add_argument("--seed", default="", help="for other pictures and texts")
    parser.add_argument("--only", default="", help="the loads that have this in their names")
    arguments = parser.parse_args()
    loads = {}
    for name, size in (("small", SMALL), ("large", LARGE)):
        for when, is_repeated in (("first", False), ("repeated", True)):
            load = functools.partial(image, size=size, is_repeated=is_repeated)
            loads[f"a {name} image, {when}, s"] = load
    for name, adapters, words in (
        ("an adapter, a short prompt", [True], 8),
        ("an adapter, a long prompt", [True], 500),
        ("an adapter and the base, 2 streams each", [True, False] * 2, 8),
    ):
        loads[f"{name}, tokens/s"] = functools.partial(streams, adapters=adapters, words=words)
    with contextlib.ExitStack() as stack:
        servers = start_servers(stack, arguments)
        for title, load in loads.items():
            if arguments.only in title:
                compare(title, load, servers, arguments)


if __name__ == "__main__":
    main()
