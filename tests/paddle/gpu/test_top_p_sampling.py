"""`truncate_top_p` against Paddle's `top_p_sampling`, which has no CPU kernel."""

import numpy as np
import paddle
import pytest

import serveops
from tests.support.distributions import assert_tokens_fit


@pytest.mark.parametrize("top_p", [0.37, 0.7, 0.95])
def test_sample_with_truncate_top_p_matches_paddle_top_p_sampling(top_p):
    paddle.set_device("gpu")
    row = -np.log1p(np.random.default_rng(0).permutation(40)).astype(np.float32)
    logits = paddle.to_tensor(np.tile(row, (20_000, 1)))
    # cuRAND's first values for consecutive seeds are not uniform.
    seeds = np.random.default_rng(1).integers(2**62, size=(20_000, 1))
    _, tokens = paddle.tensor.top_p_sampling(
        paddle.nn.functional.softmax(logits),
        paddle.full([20_000, 1], top_p),
        topp_seed=paddle.to_tensor(seeds),
    )
    result = serveops.top_logprobs(logits[:40], np.arange(40), 0, top_p=top_p, truncate_top_p=True)
    probabilities = np.exp(result.token_logprobs.numpy().astype(np.float64))
    assert_tokens_fit(tokens.numpy().ravel(), probabilities / probabilities.sum())
