"""Why a server's prefix cache missed on a conversation's next turn. Nothing here does I/O.

    prompt = Prompt.of(body, scope)        # Before the request is sent. None if it has no prompt.
    last = next((seen[n] for n in prompt.earlier_names if n in seen and prompt.follows(seen[n])), 0)
    parting = prompt.parting(last)         # None if it only adds to the last turn.
    miss = CacheMiss.of(parting, served_last, Served.of(exchange))       # None if all is well.
    seen.update(dict.fromkeys(prompt.names, prompt.fingerprint()))

`Prompt.follows` and `Prompt.parting` take the last turn's `Fingerprint`, which holds no text, or
its `Prompt`. With a `Prompt`, the parting is always exact, and has the two texts that differ.
"""

from tokenweir.text.prefixes.fingerprint import Fingerprint
from tokenweir.text.prefixes.prompt import Parting, Prompt
from tokenweir.text.prefixes.verdict import CacheMiss, Served

__all__ = ["CacheMiss", "Fingerprint", "Parting", "Prompt", "Served"]
