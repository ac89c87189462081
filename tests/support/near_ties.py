"""Compare two greedy replies, which may part only where two tokens are all but equally likely."""

#: With these fields, a completion has what `tokens_in_agreement` needs. `validate` would refuse it.
GREEDY = {"temperature": 0, "logprobs": 20}
#: llama.cpp rounds activations to 8 bits too, so the order of a sum can move a logprob this far.
Q8_ROUNDING = 0.6
OPENINGS = [
    "The history of the Roman Empire begins",
    "The history of the Roman Empire begins with",
    "def fibonacci(n):\n",
    "Dear Ms. Tanaka,\n\nThank you for",
    "To bake bread you need",
    "Le chat est sur la",
    "1, 1, 2, 3, 5, 8,",
    "Photosynthesis is the process by which " * 8,
]


def steps_of(choice):
    """Each token with the logprobs of the likeliest, from either endpoint's shape."""
    logprobs = choice["logprobs"]
    if "content" not in logprobs:
        return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))
    return [
        (step["token"], {each["token"]: each["logprob"] for each in step["top_logprobs"]})
        for step in logprobs["content"]
    ]


def tokens_in_agreement(choice, reference, rounding):
    """How many tokens are the same. Fails unless `rounding` explains every difference."""
    ours, theirs = steps_of(choice), steps_of(reference)
    for at, ((token, top), (other, other_top)) in enumerate(zip(ours, theirs, strict=False)):
        for each in (token, other):
            assert abs(top[each] - other_top[each]) <= rounding, (at, top, other_top)
        if token != other:
            assert top[token] - top[other] <= rounding, (at, top, other_top)
            return at
    return min(len(ours), len(theirs))
