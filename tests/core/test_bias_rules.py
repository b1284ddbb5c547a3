import numpy as np
import pytest

import serveops

SUPPRESSED = float(np.float32(-1e30))


def apply_rules(history, prompt_len, **features):
    rules = serveops.bias_rules(prompt_len=prompt_len, **features)
    tables = {f"bias_{name}": table[None] for name, table in rules._asdict().items()}
    logits = np.zeros((1, 5), np.float32)
    return serveops.adjust_logits(logits, [history], [prompt_len], [len(history)], **tables)[
        0
    ].tolist()


def test_bias_rules_apply_only_when_history_matches():
    features = {"logit_bias": {0: 2.5}, "bad_words": [[1], [3, 2]], "min_tokens": 2, "stop_ids": 4}
    assert apply_rules([0, 0, 3], 2, **features) == [2.5, -np.inf, -np.inf, 0, SUPPRESSED]
    assert apply_rules([0, 0, 3, 0], 2, **features) == [2.5, -np.inf, 0, 0, 0]


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"count": 3, "length": 2},
        {"logit_bias": None, "bad_words": None, "min_tokens": None, "stop_ids": 2},
        {"logit_bias": {1: None}, "bad_words": [None], "min_tokens": 3, "stop_ids": [None]},
        {"min_tokens": 3, "stop_ids": None},
    ],
    ids=str,
)
def test_bias_rules_change_nothing_when_features_are_disabled(features):
    assert apply_rules([1], 1, **features) == [0] * 5


@pytest.mark.parametrize(
    "stop_ids",
    [3, np.int32(3), np.array(3), {3}, [None, 3, 3], np.array([3, -1], np.int32), {3: ""}.keys()],
    ids=str,
)
def test_bias_rules_accept_each_stop_ids_type(stop_ids):
    assert apply_rules([0], 1, min_tokens=1, stop_ids=stop_ids) == [0, 0, 0, SUPPRESSED, 0]


@pytest.mark.parametrize(
    "logit_bias",
    [
        {"1": 2, np.int64(1): np.float32(3)},
        [[1, 2.0], ["1", 3.0]],
        {1: 5}.items(),
        [[[1], 2.0], [[0, 1], 3.0], [[4, 2], 9.0]],  # transformers' `sequence_bias`.
    ],
    ids=str,
)
def test_bias_rules_accept_each_logit_bias_type(logit_bias):
    assert apply_rules([0], 1, logit_bias=logit_bias) == [0, 5, 0, 0, 0]


@pytest.mark.parametrize(
    ("features", "error_type", "message"),
    [
        ({"min_tokens": 8, "stop_ids": [2]}, ValueError, "min_tokens=8 .* prompt_len .* None"),
        ({"min_tokens": 8, "stop_ids": 2, "prompt_len": -1}, ValueError, "prompt_len .* -1"),
        ({"bad_words": [[1], [2]], "count": 1}, ValueError, "2 rules .* do not fit"),
        ({"bad_words": [[1, 2]], "length": 1}, ValueError, "up to 2 tokens do not fit"),
        ({"bad_words": ["rain"]}, TypeError, "sequence of token ids"),
        ({"bad_words": [1, 2]}, TypeError, "sequence of token ids"),
        ({"bad_words": [[]]}, ValueError, "one or more ids"),
        ({"logit_bias": {-1: 1.0}}, ValueError, "none negative"),
        ({"logit_bias": {1: np.nan}}, ValueError, "finite or -inf"),
        ({"logit_bias": {1: 1e39}}, ValueError, "finite or -inf"),
        ({"logit_bias": {"Hello": 1}}, ValueError, "key of logit_bias .* 'Hello'"),
        ({"logit_bias": [1, 2.0]}, TypeError, "logit_bias must be a mapping or a list of"),
    ],
)
def test_bias_rules_reject_invalid_features(features, error_type, message):
    with pytest.raises(error_type, match=message):
        serveops.bias_rules(**features)
