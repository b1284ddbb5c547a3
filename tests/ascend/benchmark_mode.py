"""Lets `serveops bench` run on the simulated NPU, which has none of CANN's operators."""

import torch
from torch.utils._pytree import tree_map_only

from tests.ascend.host_operators import HostOperatorMode


def filter_top_k_top_p(logits, p=None, k=None):
    """Simulates `npu_top_k_top_p`, with the formulas and dtypes in torch-npu's documentation."""
    assert p is None or (p.dtype, p.shape) == (logits.dtype, logits.shape[:1])
    assert k is None or (k.dtype, k.shape) == (torch.int32, logits.shape[:1])
    sorted_logits, sorted_ids = logits.float().sort()
    if k is not None:
        assert 1 <= k.min() <= k.max() <= 1024
        sorted_logits[
            sorted_logits < sorted_logits.gather(1, logits.shape[1] - k.long()[:, None])
        ] = -torch.inf
    if p is not None:
        is_removed = sorted_logits.softmax(1).cumsum(1) <= 1 - p.float()[:, None]
        is_removed[:, -1] = False
        sorted_logits[is_removed] = -torch.inf
    return sorted_logits.scatter(1, sorted_ids, sorted_logits).to(logits.dtype)


def sample_top_k_top_p(logits, top_k, top_p, q):
    """Simulates `npu_top_k_top_p_sample` with default options, for one `top_k` in all rows."""
    assert (q.dtype, q.shape) == (torch.float32, logits.shape)
    filtered_logits = filter_top_k_top_p(logits, top_p, top_k if top_k[0] <= 1024 else None)
    return (filtered_logits.float().softmax(1) / q).argmax(1), torch.empty(0)


HOST_MODELS = {
    "npu::npu_top_k_top_p": filter_top_k_top_p,
    "npu::npu_top_k_top_p_sample": sample_top_k_top_p,
}


class BenchmarkMode(HostOperatorMode):
    """Extends `HostOperatorMode` to factory functions and torch-npu's sampling operators."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        device = kwargs.get("device")
        is_factory = device is not None and device.type == "npu"
        if op.name() == "aten::copy_" and args[0].is_npu:  # The simulated copy does not cast.
            target, source = args[:2]
            return target.copy_(source.cpu().to(target.dtype).expand_as(target).contiguous())
        if op.name() == "aten::record_stream":
            return op(*args, **kwargs)
        if op.name() in HOST_MODELS:
            function, device = HOST_MODELS[op.name()], args[0].device
        elif is_factory and not op.__name__.startswith(("empty", "_to_copy")):
            function, kwargs = op, {**kwargs, "device": torch.device("cpu")}
            kwargs = tree_map_only(torch.Generator, lambda _: torch.default_generator, kwargs)
        else:
            return super().__torch_dispatch__(op, types, args, kwargs)
        self.op_names.append(op.name())
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(device), function(*args, **kwargs)
        )
