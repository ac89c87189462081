"""How long the model's step takes, by its size: for many streams, and for one draft."""

import argparse
import random
import statistics
import time

from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama.context import Context
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import measure_memory, plan
from tokenweir.engine.weights.download import gguf_for

PROMPT = 64


def tokens(count):
    return random.choices(range(259, 512), k=count)


def milliseconds(context, streams, each):
    """One step of `each` tokens for every stream. The cache is left as it was."""
    for stream in range(streams):
        context.add(stream, PROMPT, tokens(each), outputs=each)
    began = time.perf_counter()
    context.step()
    seconds = time.perf_counter() - began
    for stream in range(streams):
        context.cut(stream, PROMPT)
    return seconds * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--steps", type=int, default=15, help="of each size, one after another")
    arguments = parser.parse_args()
    options = EngineOptions("", slots=max(arguments.sizes))
    model = Model(gguf_for(arguments.model), options)
    layout = plan(options, 8192, measure_memory(model), model.free_memory, bool(model.gpus))
    context = Context(model, layout)
    context.warm_up()
    context.add(0, 0, tokens(PROMPT), outputs=1)
    context.step()
    for stream in range(1, layout.slots):
        context.copy(0, stream)
    print(f"{model.device}\n| tokens | of as many streams, ms | of one draft, ms |")
    for size in arguments.sizes:
        apart, drafted = (
            statistics.median(milliseconds(context, *shape) for _ in range(arguments.steps))
            for shape in ((size, 1), (1, size))
        )
        print(f"| {size} | {apart:.1f} | {drafted:.1f} |", flush=True)


if __name__ == "__main__":
    main()
