import json

import pytest

from tokenweir.apis.translate.chat_errors import ChatError, Overflow, read_error

MAXIMUM = "This model's maximum context length is 4096 tokens"

PROMPT_TOO_LONG = [
    f"{MAXIMUM}. However, your messages resulted in 5000 tokens.",
    f"{MAXIMUM}. However, your request has 5000 input tokens.",
    f"{MAXIMUM}, but the prompt has 5000 tokens and the reply needs at least 1.",
    f"{MAXIMUM}, but the prompt has about 5000 tokens.",
    "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
    "Input length (5000) exceeds model's maximum context length (4096).",
    "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    "Input length (5000 tokens) exceeds the maximum allowed length (4096 tokens).",
    "request (5000 tokens) exceeds the available context size (4096 tokens)",
    "Requested tokens (5000) exceed context window of 4096",
    "Input validation error: `inputs` must have less than 4096 tokens. Given: 5000",
    "Input tokens exceed the configured limit of 4,096 tokens. Your messages resulted in 5,000 "
    "tokens.",
    "The input token count (5000) exceeds the maximum number of tokens allowed (4096).",
    "This model's maximum prompt length is 4096 but the request contains 5000 tokens.",
    "Prompt contains 5000 tokens, too large for model with 4096 maximum context length",
    "Your request exceeded model token limit: 4096 (requested: 5000)",
    "prompt is too long: 5000 tokens > 4096 maximum",
]
PROMPT_AND_LIMIT = [
    MAXIMUM + ". However, you requested 9 tokens ({} in the messages, 32000 in the completion).",
    MAXIMUM + ". However, you requested 32000 output tokens and your prompt contains at least {} "
    "input tokens, for a total of at least 4097 tokens.",
    MAXIMUM + ". However, you requested about 9 tokens ({} of text input, 32000 in the output).",
    "'max_tokens' or 'max_completion_tokens' is too large: 32000. " + MAXIMUM + " and your request "
    "has {} input tokens.",
    "You passed {} input tokens and requested 32000 output tokens. However, the model's context "
    "length is only 4096 tokens.",
    "Requested token count exceeds the model's maximum context length of 4096 tokens. You "
    "requested a total of 9 tokens: {} tokens from the input messages and 32000 tokens for the "
    "completion.",
    "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: {} `inputs` tokens and 32000 "
    "`max_new_tokens`",
    "input length and `max_tokens` exceed context limit: {} + 32000 > 4096",
]


@pytest.mark.parametrize("message", PROMPT_TOO_LONG)
def test_a_prompt_that_is_too_long(message):
    assert read_error(400, {"error": {"message": message}}).overflow == Overflow(5000, 4096)


@pytest.mark.parametrize("wording", PROMPT_AND_LIMIT)
def test_the_limit_is_at_fault_only_if_the_prompt_fits(wording):
    assert read_error(400, wording.format(900)).overflow == Overflow(900, 4096, 32000, True)
    assert read_error(400, wording.format(5000)).overflow == Overflow(5000, 4096, 32000, False)


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=4096.",
        "max_completion_tokens is too large: 32000.This model supports at most 4096 completion",
        "`max_tokens` must be less than or equal to `8192`",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
    ],
)
def test_a_limit_that_is_too_high_for_any_prompt(message):
    assert read_error(400, message).overflow.is_limit_at_fault


@pytest.mark.parametrize(
    ("error", "overflow"),
    [
        ({"error": "the input length exceeds the context length"}, Overflow()),
        ({"error": {"message": "No.", "code": "context_length_exceeded"}}, Overflow()),
        (f"{MAXIMUM}, but the prompt has 90000 characters.", Overflow(None, 4096)),
        (
            {"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 9, "n_ctx": 8}},
            Overflow(9, 8),
        ),
        ("max_tokens must be at least 1", None),
        ("context deadline exceeded", None),
    ],
)
def test_other_wordings(error, overflow):
    assert read_error(400, error).overflow == overflow


def test_a_rate_limit_is_no_overflow():
    assert read_error(429, "Please reduce the length of the messages.").overflow is None


@pytest.mark.parametrize(
    "error",
    [
        {"error": {"message": "No.", "code": 400}},
        {"object": "error", "message": "No.", "code": 400},
        {"error": "No.", "error_type": "validation"},
        {"error": "Bad Request", "message": "No."},
        {"detail": "No."},
        [{"error": {"message": "No."}}],
        {"error": {"message": json.dumps({"error": {"message": "No."}})}},
        b'{"error": "No."}',
        "No.\n",
    ],
)
def test_the_message_is_found_in_every_shape(error):
    read = read_error(400, error)
    assert (read.message, read.code) == ("No.", None)


def test_the_labels_are_kept():
    error = {"error": {"message": "No.", "code": "c", "param": "p", "type": "t"}}
    assert read_error(400, error) == ChatError("No.", "c", "p", "t")
    error = {"detail": [{"loc": ["body", "n"], "msg": "Too high"}]}
    assert read_error(422, error).message == "body.n: Too high"


@pytest.mark.parametrize("error", [None, "", 7, [], {}, {"error": {"message": [None]}}])
def test_an_error_that_says_nothing(error):
    assert read_error(502, error).message == "The backend gave an error (502)."
