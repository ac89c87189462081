import pytest

from harness import REQUEST
from tokenweir.testing import run


@pytest.mark.parametrize(
    ("prefer", "sent", "expected"),
    [
        ("nvext", {"ignore_eos": True, "nvext": {"ignore_eos": False}}, {"ignore_eos": False}),
        ("root", {"top_k": 0, "nvext": {"top_k": 5, "min_p": 0}}, {"top_k": 0, "min_p": 0}),
        ("nvext", {"top_k": 5, "nvext": {"top_k": None}}, {"top_k": 5}),
        ("root", {"top_k": None, "nvext": {"top_k": 5}}, {"top_k": 5}),
        (
            "nvext",
            {"nvext": {"guided_regex": "a", "cache_salt": "s"}, "guided_choice": []},
            {"nvext": {"cache_salt": "s"}, "guided_regex": "a", "guided_choice": []},
        ),
        ("nvext", {"guided_regex": "a", "nvext": {"guided_regex": ""}}, {"guided_regex": "a"}),
        ("root", {"guided_regex": "", "nvext": {"guided_regex": "a"}}, {"guided_regex": "a"}),
        ("nvext", {"nvext": None}, {"nvext": None}),
        (
            "nvext",
            {"max_tokens": -1, "nvext": {"min_tokens": 9}},
            {"max_tokens": -1, "min_tokens": 9},
        ),
    ],
)
def test_each_field_ends_up_once_at_the_root(prefer, sent, expected):
    result = run([{"merge_nvext": {"prefer": prefer}}], REQUEST, **sent)
    assert result.sent == REQUEST | expected


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        ({"guided_json": "{}", "nvext": {"guided_regex": "a"}}, "guided_json and guided_regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "and response_format"),
        ({"max_completion_tokens": 5, "nvext": {"min_tokens": 6}}, "above max_tokens (5), got 6"),
    ],
)
def test_contradictions_are_a_400(sent, said):
    result = run("defaults", REQUEST, **sent)
    assert result.status == 400
    assert said in result.error["message"]
