"""The distribution of each filter mode on Paddle tensors."""

from tests.support.distributions import assert_mode_matches_model, for_each_mode


@for_each_mode
def test_sampling_ops_match_float64_model(mode, device):
    assert_mode_matches_model(device, mode)
