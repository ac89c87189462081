import pytest

from tokenweir import Exchange, hookimpl
from tokenweir.apis.endpoints import classify
from tokenweir.testing import Rig, run
from tokenweir.util.errors import StartupError
from tokenweir_plugins.set_params import SetParams

CAP = {"caps": {"max_tokens": 100}}
THINKING = "chat_template_kwargs/enable_thinking"


@pytest.mark.parametrize(
    ("options", "asked", "sent"),
    [
        ({"defaults": {"temperature": 0.2}}, {}, {"temperature": 0.2}),
        ({"defaults": {"temperature": 0.2}}, {"temperature": None}, {"temperature": 0.2}),
        ({"defaults": {"temperature": 0.2}}, {"temperature": 0}, {"temperature": 0}),
        ({"defaults": {"top_k": 5}}, {"nvext": {"top_k": 9}}, {"nvext": {"top_k": 9}}),
        (
            {"defaults": {"max_tokens": 5}},
            {"max_completion_tokens": 9},
            {"max_completion_tokens": 9},
        ),
        ({"defaults": {"max_completion_tokens": 5}}, {}, {"max_completion_tokens": 5}),
        ({"overrides": {"seed": 1}}, {"seed": 2}, {"seed": 1}),
        ({"overrides": {"top_k": 5}}, {"nvext": {"top_k": 9}}, {"nvext": {"top_k": 5}}),
        (
            {"overrides": {THINKING: False}},
            {"chat_template_kwargs": {"a": 1}},
            {"chat_template_kwargs": {"a": 1, "enable_thinking": False}},
        ),
        (
            {"overrides": {THINKING: False}},
            {"chat_template_kwargs": "x"},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        ({"caps": {"n": 2, "temperature": 1}}, {"n": 9}, {"n": 2}),
        ({"caps": {"n": 2}}, {"n": 1}, {"n": 1}),
        ({"caps": {"top_k": 40}}, {"top_k": -1}, {"top_k": 40}),
        ({"caps": {"top_k": 40}}, {"nvext": {"top_k": 99}}, {"nvext": {"top_k": 40}}),
        (CAP, {}, {"max_tokens": 100}),
        (CAP, {"max_tokens": 7}, {"max_tokens": 7}),
        (CAP, {"max_tokens": -1}, {"max_tokens": 100}),
        (CAP, {"max_tokens": "999"}, {"max_tokens": 100}),
        (CAP, {"max_tokens": 7, "n_predict": 999}, {"max_tokens": 7, "n_predict": 100}),
        ({"remove": ["user", "a/b", "c/d"]}, {"user": "u", "a": {"b": 1}}, {"a": {}}),
        ({"remove": ["ignore_eos"]}, {"nvext": {"ignore_eos": True}}, {"nvext": {}}),
        ({"remove": ["n"], "defaults": {"n": 3}, "caps": {"n": 2}}, {"n": 1}, {"n": 2}),
    ],
)
def test_what_the_backend_gets(options, asked, sent):
    assert run({"set_params": options}, asked).sent == sent


def test_the_limit_on_output_is_spelt_as_the_endpoint_does():
    assert run({"set_params": CAP}, {}, endpoint="responses").sent == {"max_output_tokens": 100}
    assert run({"set_params": CAP}, {}, endpoint="native").sent == {"n_predict": 100}


def test_only_the_listed_endpoints_are_touched():
    options = {"overrides": {"dimensions": 8}}
    assert run({"set_params": options}, {}, endpoint="embeddings").sent == {}
    options["endpoints"] = ["embeddings"]
    assert run({"set_params": options}, {}, endpoint="embeddings").sent == {"dimensions": 8}


def test_a_number_in_quotes_does_not_get_round_a_cap():
    result = run({"set_params": {"caps": {"n": 2}}}, n="9")
    assert (result.status, result.error["param"], result.sent) == (400, "n", None)


def test_a_later_edit_does_not_reach_the_next_request():
    class AddStop:
        @hookimpl
        def on_request(self, exchange):
            exchange.body["stop"].append("b")

    with Rig([{"set_params": {"defaults": {"stop": ["a"]}}}, AddStop]) as rig:
        assert [rig.send().sent["stop"] for _ in range(2)] == [["a", "b"]] * 2


def test_a_limit_that_is_no_count_stops_start_up():
    with pytest.raises(StartupError, match="max_tokens must be a count of tokens"):
        Rig({"set_params": {"defaults": {"max_tokens": "many"}}})


def test_a_compaction_gains_no_fields():
    options = {"defaults": {"top_p": 1}, "overrides": {"seed": 1}, "caps": {"max_tokens": 9}}
    request = Exchange(
        "POST", classify("POST", "/v1/responses/compact"), body={"input": "a", "n": 1}
    )
    SetParams(**options, remove=["n"]).on_request(request)
    assert request.body == {"input": "a"}
