"""A stub of FastDeploy's sampler module, which has its hooks and their order of calls.

The stub records each pass over the vocabulary in `calls`. Unpatched sampling returns "upstream".
"""

from types import SimpleNamespace

import paddle

FD_SAMPLING_CLASS = "base"
envs = SimpleNamespace(FD_DETERMINISTIC_LOG_MODE=False)
calls = []


def compute_softmax(logits, axis=-1):
    calls.append("softmax")
    return paddle.nn.functional.softmax(logits, axis)


F = SimpleNamespace(softmax=compute_softmax, log_softmax=paddle.nn.functional.log_softmax)


def min_p_sampling(probs, min_p_arr, min_p_arr_cpu):
    calls.append("min_p")
    return probs * (probs >= probs.max(1, keepdim=True) * min_p_arr[: len(probs)]).astype("float32")


def _apply_triton_top_k_top_p(logits, top_p, top_k=None, top_k_list=None, return_mask=False):
    """Applies top-k only."""
    calls.append("triton")
    kth_logits = logits.sort(descending=True).take_along_axis(top_k[: len(logits)] - 1, 1)
    return logits.masked_fill(logits < kth_logits, float("-inf"))


def _random_sample(probs, topp_seed=None):
    return "upstream"


def _sample_from_probs(probs, sampling_metadata, top_p=None, top_k=None, topp_seed=None):
    return "upstream"


def _compute_sampling_mask(probs, top_p, top_k=None, top_k_list=None):
    return "upstream"


def top_p_candidates(probs):
    return probs


class Sampler:
    def __init__(self, fd_config=None):
        self.forward = self.forward_cuda
        self.early_stopper = SimpleNamespace(process=lambda probs: calls.append(probs))

    def forward_cuda(self, logits, sampling_metadata, p_done_idxs=()):
        tables = sampling_metadata
        output = SimpleNamespace(logprobs=F.log_softmax(logits))
        if FD_SAMPLING_CLASS == "triton":
            logits = _apply_triton_top_k_top_p(logits, tables.top_p, top_k=tables.top_k)
        probs = F.softmax(logits)
        probs = min_p_sampling(probs, tables.min_p, tables.min_p_list)
        if tables.keep_sampling_mask:
            output.mask = _compute_sampling_mask(probs, tables.top_p, top_k=tables.top_k)
        if FD_SAMPLING_CLASS == "triton":
            output.tokens = _random_sample(probs, topp_seed=tables.seed)
        else:
            output.tokens = _sample_from_probs(probs, tables)
        if tables.enable_early_stop:
            self.early_stopper.process(probs)
        output.logits = logits
        return output


class SpeculativeSampler:
    def __init__(self, fd_config):
        self.forward = self.forward_cuda
        self.spec_method = SimpleNamespace(name=fd_config.method)
        self.verify_strategy = SimpleNamespace(name=fd_config.verify_strategy)

    def _normal_sample(self, probs, tables):
        probs = min_p_sampling(probs, tables.min_p, tables.min_p_list)
        return _sample_from_probs(probs, tables, tables.top_p, tables.top_k, tables.seed)

    def _verify_and_sample(self, probs, tables, slots):
        if self.verify_strategy.name == "GREEDY":
            return paddle.argmax(probs, axis=-1)
        if self.verify_strategy.name == "TOPP":
            return top_p_candidates(probs)
        seeds = tables.seed[slots] + 4 * paddle.arange(len(slots)).unsqueeze(1)
        return _sample_from_probs(probs, tables, tables.top_p[slots], tables.top_k[slots], seeds)

    def forward_cuda(self, logits, sampling_metadata, max_model_len, share_inputs):
        tables, output = sampling_metadata, SimpleNamespace()
        slots = share_inputs["batch_id_per_token_output"][: len(logits)]
        probs = F.softmax(logits)
        if self.spec_method.name == "NAIVE":
            output.tokens = self._normal_sample(probs, tables)
        else:
            output.tokens = self._verify_and_sample(probs, tables, slots)
        if tables.keep_sampling_mask:
            target_probs = F.softmax(logits[share_inputs["accepted_rows"]], axis=-1)
            output.mask = _compute_sampling_mask(target_probs, tables.top_p[slots])
        return output
