import numpy as np
import paddle
import pytest

import serveops
from serveops.testing.cases.quantized_head import compare_logits, make_normal_matrix
from tests.paddle import graphs

HIDDEN, WEIGHT = make_normal_matrix(3, 40), make_normal_matrix(500, 40)


def assert_top_k_is_exact(logits, weight):
    exact_logits = HIDDEN.astype(np.float64) @ weight.T
    compare_logits({"hidden": HIDDEN, "weight": weight, "k": 64}, 0, logits.numpy(), exact_logits)


def test_lm_head_rejects_updated_weight_until_refresh():
    hidden, weight = paddle.to_tensor(HIDDEN), paddle.to_tensor(WEIGHT)
    head = serveops.quantize_lm_head(weight)
    address = head.codes.data_ptr()
    weight.scale_(-1)
    with pytest.raises(ValueError, match="updated in place"):
        serveops.lm_head(hidden, head)
    head.refresh()
    assert head.codes.data_ptr() == address
    assert_top_k_is_exact(serveops.lm_head(hidden, head), -WEIGHT)


def test_lm_head_reports_reloaded_linear_layer():
    hidden, layer = paddle.to_tensor(HIDDEN), paddle.nn.Linear(40, 500, bias_attr=False)
    layer.set_state_dict({"weight": WEIGHT.T})
    head = serveops.quantize_lm_head(layer.weight.T)
    assert_top_k_is_exact(serveops.lm_head(hidden, head), WEIGHT)
    layer.set_state_dict({"weight": -WEIGHT.T})
    with pytest.raises(ValueError, match=r"head.refresh\(\)"):
        serveops.lm_head(hidden, head), serveops.check()
    head.refresh()
    assert_top_k_is_exact(serveops.lm_head(hidden, head), -WEIGHT)


@pytest.mark.parametrize("mode", [graphs.call_with_sot, graphs.call_full_graph])
def test_traced_lm_head_accepts_existing_head(mode):
    head = serveops.quantize_lm_head(paddle.to_tensor(WEIGHT))

    def compute_logits(hidden):
        return serveops.lm_head(hidden, head)

    assert_top_k_is_exact(mode(compute_logits, {"hidden": paddle.to_tensor(HIDDEN)}), WEIGHT)
