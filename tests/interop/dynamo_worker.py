"""A Dynamo worker with no model: it counts upwards, and ends after eight tokens unless told not to.

Runs in Dynamo's own environment, with a folder that has the model's config and tokenizer, and
a file to write each request to.
"""

import asyncio
import json
import sys
from pathlib import Path

from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

FOLDER = sys.argv[1]
VOCABULARY = json.loads(Path(FOLDER, "tokenizer.json").read_text())["model"]["vocab"]
DIGITS = [VOCABULARY[str(digit)] for digit in range(10)]
END = VOCABULARY["<|im_end|>"]


async def generate(request):
    stop = request["stop_conditions"]
    Path(sys.argv[2]).write_text(json.dumps(request, default=str))
    for position in range(stop.get("max_tokens") or 50):
        if position == 7 and not stop.get("ignore_eos"):
            yield {"token_ids": [END], "finish_reason": "stop"}
            return
        yield {"token_ids": [DIGITS[position % 10]]}
    yield {"token_ids": [], "finish_reason": "length"}


async def main():
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint = runtime.endpoint("dynamo.backend.generate")
    kinds = ModelType.Chat | ModelType.Completions
    await register_model(
        ModelInput.Tokens, kinds, endpoint, FOLDER, "m", worker_type=WorkerType.Aggregated
    )
    await endpoint.serve_endpoint(generate)


asyncio.run(main())
