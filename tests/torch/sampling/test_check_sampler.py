import itertools

import pytest
import torch

import serveops
from serveops.bench.baselines.torch_sampling import filter_logits
from serveops.bench.baselines.torch_sampling import sample as sample_in_torch
from serveops.testing import check_sampler


def run_check(sampler, device, **options):
    torch.manual_seed(0)
    return check_sampler(sampler, like=torch.empty(0, device=device.device), **options)


def make_seeded_sampler(**mode):
    steps = itertools.count()
    return lambda logits, temperature, top_k, top_p: serveops.sample(
        logits, 0, next(steps), temperature=temperature, top_k=top_k, top_p=top_p, **mode
    )


@pytest.mark.parametrize(("vocab_size", "draws"), [(1000, 8192), (8203, 1024)])
def test_check_sampler_passes_sample(vocab_size, draws, device):
    report = run_check(make_seeded_sampler(), device, vocab_size=vocab_size, draws=draws)
    assert report.passed, report
    assert str(report).startswith(f"PASSED: 16 of 16 trials hold, at {draws} draws")


def test_check_sampler_passes_torch_sampler_that_overwrites_input(device):
    def sample_and_overwrite_logits(logits, temperature, top_k, top_p):
        return torch.multinomial(
            filter_logits(logits.div_(temperature), top_k, top_p).softmax(-1), 1
        )

    report = run_check(sample_and_overwrite_logits, device, vocab_size=100, draws=4096)
    assert report, report


@pytest.mark.parametrize("mode", [{"filter_order": "joint"}, {"truncate_top_p": True}], ids=str)
def test_check_sampler_passes_only_the_stated_filter_mode(mode, device):
    options = {"vocab_size": 100, "draws": 2048}
    assert run_check(make_seeded_sampler(**mode), device, **options, **mode)
    assert not run_check(make_seeded_sampler(**mode), device, **options)
    assert not run_check(make_seeded_sampler(), device, **options, **mode)


def replace_first_token(tokens, token):
    tokens[0] = token
    return tokens


DEFECTIVE_SAMPLERS = {
    "top_k plus 1": (
        lambda logits, temperature, top_k, top_p: sample_in_torch(
            logits, temperature, top_k and top_k + 1, top_p
        ),
        "down to rank 6",
    ),
    "top_k minus 1": (
        lambda logits, temperature, top_k, top_p: sample_in_torch(
            logits, temperature, top_k - (top_k > 1), top_p
        ),
        "of the draws, expected",
    ),
    "top-p before top-k": (
        lambda logits, temperature, top_k, top_p: sample_in_torch(
            filter_logits(logits / temperature, 0, top_p), 1.0, top_k, 1.0
        ),
        "that the filters keep",
    ),
    "temperature last": (
        lambda logits, temperature, top_k, top_p: sample_in_torch(
            filter_logits(logits, top_k, top_p), temperature, 0, 1.0
        ),
        "that the filters keep",
    ),
    "top-p ignored": (
        lambda logits, temperature, top_k, top_p: sample_in_torch(logits, temperature, top_k, 1.0),
        "that the filters keep",
    ),
    "temperature ignored": (
        lambda logits, temperature, top_k, top_p: sample_in_torch(logits, 1.0, top_k, top_p),
        "of the draws, expected",
    ),
    "one masked token": (
        lambda logits, temperature, top_k, top_p: replace_first_token(
            sample_in_torch(logits, temperature, top_k, top_p), logits[0].argmin()
        ),
        "1 draws were of a masked token",
    ),
    "uniform in [0, 0.5)": (
        lambda logits, temperature, top_k, top_p: (
            filter_logits(logits / temperature, top_k, top_p).softmax(-1).cumsum(-1)
            < torch.rand_like(logits[:, :1]) / 2
        ).sum(-1),
        "FAIL unshuffled Zipf",
    ),
    "id 0 on flat rows": (
        lambda logits, temperature, top_k, top_p: (
            sample_in_torch(logits, temperature, top_k, top_p) * logits.any(-1)
        ),
        "FAIL unshuffled flat",
    ),
    "one token of -1": (
        lambda logits, temperature, top_k, top_p: replace_first_token(
            sample_in_torch(logits, temperature, top_k, top_p), -1
        ),
        "outside the vocabulary",
    ),
}


@pytest.mark.parametrize("defect", DEFECTIVE_SAMPLERS)
def test_check_sampler_reports_injected_defect(defect, device):
    sampler, message = DEFECTIVE_SAMPLERS[defect]
    report = run_check(sampler, device, vocab_size=64, draws=2048)
    assert not report.passed
    assert str(report).startswith("FAILED")
    assert message in str(report)


def test_check_sampler_respects_false_alarm_rate(device):
    sampler = make_seeded_sampler()
    options = {"vocab_size": 64, "draws": 1024, "false_alarm": 0.2}
    assert sum(not run_check(sampler, device, **options) for _ in range(10)) <= 2


def test_check_sampler_rejects_invalid_arguments(device):
    with pytest.raises(ValueError, match="an integer for each of 1024 rows, got float64"):
        run_check(
            lambda logits, temperature, top_k, top_p: logits[:, 0],
            device,
            vocab_size=64,
            draws=1024,
        )
    for name, value in (("vocab_size", 3), ("draws", 0), ("false_alarm", 0)):
        with pytest.raises(ValueError, match=f"check_sampler: {name} must be between"):
            run_check(sample_in_torch, device, **{name: value})
