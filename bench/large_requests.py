"""How time and memory grow with a request's size, and how long it holds up another stream.

Linux only. Each row starts a fresh proxy with the default chain.
"""

import http.client
import itertools
import re
import sys
import threading
import time
from pathlib import Path

from caller import agent_request, chat
from mock_upstream import encode
from servers import TOKENWEIR, started

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def image(megabytes):
    return chat([{"type": "image_url", "image_url": {"url": "A" * megabytes * 10**6}}])


def invalid_at_the_end(turns):
    request = agent_request(turns)
    request["messages"].append({"role": "usr"})
    return request


CASES = [
    ("2,000 messages", CHAT, lambda: agent_request(1000)),
    ("20,000 messages", CHAT, lambda: agent_request(10_000)),
    ("20,000 messages, the last invalid", CHAT, lambda: invalid_at_the_end(10_000)),
    ("a 6 MB image", CHAT, lambda: image(6)),
    ("a 60 MB image", CHAT, lambda: image(60)),
    ("190,000 token ids", COMPLETIONS, lambda: {"prompt": [1234] * 190_000}),
    ("1,900,000 token ids", COMPLETIONS, lambda: {"prompt": [1234] * 1_900_000}),
    (
        "1,900,000 token ids, the last invalid",
        COMPLETIONS,
        lambda: {"prompt": [1234] * 1_900_000 + [-1]},
    ),
    ("20 million empty arrays", COMPLETIONS, lambda: {"prompt": [[]] * 20_000_000}),
]


def post(server, path, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", path, body)
    return connection.getresponse()


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000


def watch_streams(server, done, gaps):
    """Note the gaps between the tokens of streams that are paced at 20 ms."""
    while not done.is_set():
        with post(server, CHAT, encode(chat("mock:paced50", stream=True))) as response:
            times = [time.perf_counter() for line in response if b"word" in line]
        gaps += [later - earlier for earlier, later in itertools.pairwise(times)]


def main():
    print("| request | MB | status | time, ms | added memory, MB | longest gap, ms |")
    with started(sys.executable, Path(__file__).with_name("mock_upstream.py")) as upstream:
        for name, path, build in CASES:
            body = encode(build())
            with started(*TOKENWEIR, "serve", "--upstream", upstream.url) as server:
                post(server, CHAT, b"{}").close()  # Loads what a first refusal needs.
                done, gaps, memory = threading.Event(), [], peak_megabytes(server)
                watcher = threading.Thread(target=watch_streams, args=(server, done, gaps))
                watcher.start()
                time.sleep(0.1)
                began = time.perf_counter()
                with post(server, path, body) as response:
                    took = time.perf_counter() - began
                done.set()
                watcher.join()
                figures = (took * 1000, peak_megabytes(server) - memory, max(gaps) * 1000)
            shown = " | ".join(f"{figure:.0f}" for figure in figures)
            print(f"| {name} | {len(body) / 1e6:.1f} | {response.status} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
