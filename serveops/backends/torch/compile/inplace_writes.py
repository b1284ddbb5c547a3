"""In-place ops under torch.compile.

torch's functionalization recreates a mutated view from its base, and uses the wrong offset if the
view's offset is symbolic or the base has an offset. `Tensor.copy_` does not have that defect.
"""

from typing import Any

import torch

from serveops.core.op_table import Signature

_library = torch.library.Library("serveops_tracing", "FRAGMENT")


def define_traced_inplace_op(operator: Any, signature: Signature) -> Any:
    """Wraps `operator`, so that it writes a tensor with a storage offset through a copy.

    The wrapper is a composite op, since offsets are known only when tracing decomposes such ops.
    """
    written_indices = [
        index for index, parameter in enumerate(signature.parameters) if parameter.written
    ]

    def call_with_copies(*arguments: Any) -> Any:
        # This import is slow, and an eager program never needs it.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        copies = {
            index: arguments[index].clone()
            for index in written_indices
            if not statically_known_true(arguments[index].storage_offset() == 0)
        }
        results = operator(*(copies.get(index, value) for index, value in enumerate(arguments)))
        for index, copy in copies.items():
            arguments[index].copy_(copy)
        return results

    _library.define(str(operator._schema).removeprefix("serveops::"))
    _library.impl(signature.op, call_with_copies, "CompositeImplicitAutograd")
    return getattr(torch.ops.serveops_tracing, signature.op).default
