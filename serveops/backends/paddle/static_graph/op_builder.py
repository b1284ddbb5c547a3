"""Appends an op to the Paddle graph that is being built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.pir import Value

from serveops.backends.paddle import native
from serveops.backends.paddle.static_graph.activation import WRITES_ATTRIBUTE, activate_passes
from serveops.core.op_table import Parameter, Signature


@dataclass(frozen=True)
class GraphOpBuilder:
    """Appends one op to the current graph.

    It validates each argument first, because Paddle aborts the process on an unexpected one.
    """

    signature: Signature
    registered_name: str
    pack_attributes: Callable[..., list[int]]
    input_indices: tuple[int, ...]  # For each parameter, its index among the op's inputs, or -1.

    def append_op(self, *arguments: Any) -> Any:
        inputs: list[Any] = [None] * (max(self.input_indices) + 1)
        constants, written_indices = [], {}
        for parameter, index, argument in zip(
            self.signature.parameters, self.input_indices, arguments, strict=True
        ):
            if parameter.type in ("Tensor", "Data"):
                inputs[index] = self._convert_tensor(parameter, argument)
                if parameter.written:
                    written_indices[f"{self.signature.op}: {parameter.name}"] = index
            elif type(argument) is Value:
                inputs[index] = self._encode_size_as_shape(parameter, argument)
            constants.append(0 if type(argument) is Value else argument)
        attributes = self.pack_attributes(*constants)

        if written_indices:
            results = self._append_writing_op(inputs, attributes, written_indices)
        else:
            results = self._append_custom_op(inputs, attributes)
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def _append_writing_op(
        self, inputs: list[Any], attributes: list[int], written_indices: dict[str, int]
    ) -> list[Value]:
        activate_passes()
        from serveops.backends.paddle.static_graph.inplace_write import finish_write, prepare_write

        operands = list(inputs)
        for label, index in written_indices.items():
            operands[index] = prepare_write(label, inputs[index])
        outputs = self._append_custom_op(operands, attributes)
        result_count = len(self.signature.results)
        written_values = outputs[result_count:]
        written_values[0].get_defining_op().set_str_array_attr(
            WRITES_ATTRIBUTE, list(written_indices)
        )
        for (label, index), value in zip(written_indices.items(), written_values, strict=True):
            finish_write(label, inputs[index], value)
        return outputs[:result_count]

    def _append_custom_op(self, inputs: list[Any], attributes: list[int]) -> list[Value]:
        native.take_inference_error()
        # An op without scalar parameters has no attribute.
        arguments = [*inputs, attributes] if attributes else inputs
        outputs: list[Value] = paddle._C_ops._run_custom_op(self.registered_name, *arguments)
        if error := native.take_inference_error():
            raise error
        has_gradient_op = any(parameter.type == "Data" for parameter in self.signature.parameters)
        for output in outputs:
            # Otherwise Paddle looks for the output's gradient op, and fails to find one.
            is_integer = output.dtype in (paddle.int32, paddle.int64, paddle.bool)
            output.stop_gradient |= is_integer or not has_gradient_op
        return outputs

    def _convert_tensor(self, parameter: Parameter, argument: Any) -> Value | None:
        label = f"{self.signature.op}: {parameter.name}"
        if isinstance(argument, paddle.Tensor):
            argument = paddle.jit.dy2static.convert_operators.convert_load(argument)
        if isinstance(argument, Value):
            if paddle.pir.is_fake_value(argument) or not argument.is_dense_tensor_type():
                raise TypeError(f"{label} must be a dense tensor, got another kind of graph value")
        elif argument is not None:
            type_name = type(argument).__name__
            raise TypeError(f"{label} must be a value of the static graph, got {type_name}")
        return argument

    def _encode_size_as_shape(self, parameter: Parameter, size: Value) -> Value:
        if parameter.type != "Size":
            # After a TypeError, SOT retries with constants.
            raise TypeError(
                f"{self.signature.op}: {parameter.name} must be a constant, got a graph value"
            )
        return paddle.empty([size.reshape([]) if size.ndim else size, 0], "int32")
