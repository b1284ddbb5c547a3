"""Runs one case on one device, and compares the outcome with the reference."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import serveops
from serveops.core.op_table import OPS
from serveops.reference import faults
from serveops.testing.case import Case, ExceptionTypes
from serveops.testing.cases import SUITES
from serveops.testing.devices import Device
from serveops.testing.layouts import CANONICAL, InputLayout

# How to call an op on its tensor arguments: eagerly, compiled, in a graph, and so on.
type Mode = Callable[[Callable[..., Any], dict[str, Any]], Any]


def call_eagerly(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return function(**arguments)


def verify_case(
    case: Case, device: Device, layout: InputLayout = CANONICAL, mode: Mode = call_eagerly
) -> None:
    """Raises `AssertionError` unless `device` gives the outcome of the case and the reference.

    The arguments that an op writes count as further results, in the case's `expected` too.
    """
    suite, written_names = SUITES[case.op], OPS[case.op].written
    arrays = {
        name: layout.convert(suite, name, value)
        for name, value in case.arguments.items()
        if isinstance(value, np.ndarray)
    }
    # A written argument may have the shapes of a per-row one, but never comes from the host.
    layout_suite = replace(suite, per_row=tuple(set(suite.per_row) - set(written_names)))
    tensors = {
        name: layout.to_tensor(device, layout_suite, name, array) for name, array in arrays.items()
    }
    if not device.writes_views:
        tensors.update({name: device.to_tensor(arrays[name]) for name in written_names})
    arguments = {**case.arguments, **tensors}
    # An op with no results returns its written argument.
    state_names = written_names if OPS[case.op].results else []
    function = (
        _append_written_arguments(case.function, state_names) if state_names else case.function
    )
    if case.argument_error:
        exception_types, substring = case.argument_error
        message = _get_error_message(exception_types, lambda: mode(function, arguments))
        _assert_condition(
            f"{case.op}: " in message and substring in message, f"the error message was: {message}"
        )
        return

    with faults.record_faults() as messages:
        copies = {name: array.copy() for name, array in arrays.items()}
        expected = _list_results(function(**{**case.arguments, **copies}))
    if case.fault is not None:
        _assert_condition(
            messages[:1] == [f"{case.op}: {case.fault}"], f"the reference found {messages}"
        )
    if case.expected is not None:
        expected_lists = [result.tolist() for result in expected]
        for index, name in enumerate(state_names, -len(state_names)):
            expected_lists[index] = expected[index].reshape(case.arguments[name].shape).tolist()
        _assert_condition(
            expected_lists == list(case.expected), f"the reference gave {expected_lists}"
        )
    if messages and not device.defers_faults:
        message = _get_error_message(ValueError, lambda: mode(function, arguments))
        _assert_condition(messages[0] in message, f"expected '{messages[0]}', got '{message}'")
        for name in state_names:
            _assert_arrays_equal(
                f"{name}, after the error,", device.to_numpy(tensors[name]), arrays[name]
            )
        return

    actual = [device.to_numpy(result) for result in _list_results(mode(function, arguments))]
    is_output_unspecified = bool(messages) and suite.any_fallback_output
    if messages:
        message = _get_error_message(ValueError, serveops.check)
        is_expected_fault = message in messages or (is_output_unspecified and case.fault is None)
        _assert_condition(is_expected_fault, f"expected one of {messages}, got '{message}'")
    serveops.check()
    comparator = suite.comparator
    for index, (actual_result, expected_result) in enumerate(zip(actual, expected, strict=True)):
        _assert_arrays_equal(
            f"result {index}",
            actual_result,
            expected_result,
            compare_values=not (is_output_unspecified or comparator),
        )
        if suite.has_exp_ln_error and actual_result.dtype.kind == "f":
            actual_result = remove_exp_ln_error(actual_result, expected_result, device.exp_ln_ulps)
        if comparator:
            comparator({**case.arguments, **arrays}, index, actual_result, expected_result)
    for name, array in arrays.items():
        if layout is CANONICAL and name not in written_names:
            _assert_arrays_equal(f"input {name}", device.to_numpy(tensors[name]), array)


def remove_exp_ln_error(actual: np.ndarray, expected: np.ndarray, ulps: int) -> np.ndarray:
    """Moves log-probabilities towards `expected` by the error of an exp and ln that are `ulps` off.

    The total weight is a product of two exps, for a token and its tile. Their relative errors are
    absolute in its ln, whose own error is relative to at most the size of a log-probability.
    """
    with np.errstate(invalid="ignore"):
        bound = ulps * np.finfo(np.float32).eps * (2 + np.abs(expected))
        corrected_values = actual - np.clip(actual - expected, -bound, bound)
    return np.where(np.isfinite(actual) & np.isfinite(expected), corrected_values, actual)


def _append_written_arguments(
    op: Callable[..., Any], written_names: list[str]
) -> Callable[..., Any]:
    """Wraps `op` to return its results, followed by the arguments that it wrote."""

    def call_op(**arguments: Any) -> list[Any]:
        # Not a comprehension, which Paddle's SOT cannot trace on Python 3.13.
        results = _list_results(op(**arguments))
        for name in written_names:
            results.append(arguments[name])
        return results

    call_op.__name__ = op.__name__
    return call_op


def _list_results(call_result: Any) -> list[Any]:
    return list(call_result) if isinstance(call_result, (tuple, list)) else [call_result]


def _get_error_message(exception_types: ExceptionTypes, call: Callable[[], Any]) -> str:
    try:
        call()
    except exception_types as error:
        return str(error)
    raise AssertionError(f"no exception was raised; expected {exception_types}")


def _assert_condition(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _assert_arrays_equal(
    label: str, actual: np.ndarray, expected: np.ndarray, compare_values: bool = True
) -> None:
    """Compares `actual` with `expected` bit for bit, NaN payloads and signed zeros included."""
    type_labels = [f"{array.dtype}{list(array.shape)}" for array in (actual, expected)]
    _assert_condition(
        type_labels[0] == type_labels[1], f"{label} is {type_labels[0]}, expected {type_labels[1]}"
    )
    if compare_values and actual.tobytes() != expected.tobytes():
        byte_arrays = [np.frombuffer(array.tobytes(), np.uint8) for array in (actual, expected)]
        offset = int(np.argmax(byte_arrays[0] != byte_arrays[1])) // actual.itemsize
        index = [int(coordinate) for coordinate in np.unravel_index(offset, actual.shape or (1,))]
        raise AssertionError(
            f"{label} at {index} is {actual.flat[offset]}, expected {expected.flat[offset]}"
        )
