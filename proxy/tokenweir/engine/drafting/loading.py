"""Load what an engine's `draft` setting names."""

import dataclasses

import numpy as np

from tokenweir.engine.llama.model import Model
from tokenweir.engine.weights.download import gguf_for
from tokenweir.util.errors import StartupError

_MOST_SPARE_TOKENS = 512


def model_to_draft_with(target: Model) -> Model | None:
    """The target itself if it has a head. Without either, drafts come from lookups alone."""
    if (name := target.options.draft) in ("auto", "off"):
        return target if target.has_head else None
    path = gguf_for(name, with_projector=False)
    model = Model(path, dataclasses.replace(target.options, model=name, draft="off"))
    ours, theirs = model.vocabulary, target.vocabulary
    # The sizes of one family pad their vocabularies differently, and may rename a few tokens.
    sample = range(0, min(ours.size, theirs.size), 7)
    differing = np.mean([ours.piece(token) != theirs.piece(token) for token in sample])
    if model.embeds or abs(ours.size - theirs.size) > _MOST_SPARE_TOKENS or differing > 0.01:
        raise StartupError(
            f"draft: {name} has another vocabulary than {target.options.model}; "
            "name a smaller model of the same family"
        )
    return model
