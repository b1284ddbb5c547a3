"""One function for each op of the table. Outside eager mode it delegates to `GraphOpBuilder`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import paddle

from serveops.backends.paddle import native
from serveops.backends.paddle.static_graph import view_copies
from serveops.backends.paddle.static_graph.op_builder import GraphOpBuilder
from serveops.core.op_table import SIGNATURES, Signature

_is_eager = paddle.in_dynamic_mode
_is_grad_enabled = paddle.is_grad_enabled


def _create_op_function(signature: Signature) -> Callable[..., Any]:
    registered_name = "static_op_serveops_" + signature.name.rstrip("_")
    if signature.revision > 1:
        registered_name += f"_rev{signature.revision}"
    run_kernel, pack_attributes, input_indices = native.extension.create_op_functions(
        signature.name, registered_name
    )
    builder = GraphOpBuilder(signature, registered_name, pack_attributes, input_indices)
    parameters = list(enumerate(signature.parameters))
    data_index = next((index for index, parameter in parameters if parameter.type == "Data"), None)
    write_labels = {
        index: f"{signature.op}: {parameter.name}"
        for index, parameter in parameters
        if parameter.written
    }

    def call_op(*arguments: Any) -> Any:
        if not _is_eager():
            return builder.append_op(*arguments)
        if write_labels and view_copies.is_check_needed():
            for index, label in write_labels.items():
                view_copies.check_write(label, arguments[index])
        results = run_kernel(*arguments)
        if data_index is None or arguments[data_index].stop_gradient or not _is_grad_enabled():
            return results
        return _attach_gradient_guard(signature.name, arguments[data_index], results)

    return call_op


def _attach_gradient_guard(op: str, source: paddle.Tensor, results: Any) -> Any:
    """Makes backward through the floating-point `results` raise `NotImplementedError`."""

    def guard_result(result: paddle.Tensor) -> paddle.Tensor:
        is_differentiable = result.is_floating_point() or result.is_complex()
        return native.load_gradient_guard()(source, result, op)[0] if is_differentiable else result

    if results is None:  # The op wrote to `source`.
        paddle.assign(guard_result(source), source)
        return None
    if isinstance(results, tuple):
        return tuple(map(guard_result, results))
    return guard_result(results)


ops = SimpleNamespace(
    **{name: _create_op_function(entry) for name, entry in SIGNATURES.items() if not entry.private}
)
