"""Runs torch operators on the host, since the simulator has only CANN's copy operator."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
SIMULATED_OPS = (aten.copy_, aten.empty_like, aten.detach)
FACTORY_OPS = (aten.arange, aten.full, aten.ones, aten.zeros, aten.zeros_like)


class HostOperatorMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.op_names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.op_names.append(op.name())
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        has_npu_input = any(tensor.is_npu for tensor in tensors)
        device = kwargs.get("device")
        if op.overloadpacket in FACTORY_OPS and device is not None and device.type == "npu":
            return op(
                *tree_map_only(torch.Tensor, torch.Tensor.cpu, args),
                **{**kwargs, "device": torch.device("cpu")},
            ).to(device)
        if (
            op.namespace != "aten"
            or op.is_view
            or op.overloadpacket in SIMULATED_OPS
            or not has_npu_input
        ):
            return op(*args, **kwargs)
        result = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
        if op.overloadpacket.__name__.endswith("_"):
            return args[0].copy_(result)
        if kwargs.get("device") == torch.device("cpu"):
            return result
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(tensors[0].device), result)
