"""Steps that write in place. Each takes `[3, 4]` `logits` and a `counter` for control flow."""

import numpy as np
import paddle

import serveops
from serveops.backends.paddle.tracing_attributes import mark_paddle_api

LOGITS = np.float32([[1, 3, 2, 0], [0, 9, 1, 2], [5, 7, 6, 8]])


@mark_paddle_api
def penalize_logits(logits, row_count=3):
    """Subtracts 5 from each row's logit of id 1."""
    return serveops.apply_penalties_(
        logits, [[1]] * row_count, [0] * row_count, [1] * row_count, presence=5.0
    )


def sample_greedy_tokens(logits):
    return serveops.sample(logits, 0, 0, temperature=0.0)


def write_then_read_logits(logits, counter):
    penalize_logits(logits)
    return sample_greedy_tokens(logits), counter * 2


def write_logits_without_reading(logits, counter):
    penalize_logits(logits)
    return (counter * 2,)


def write_and_use_result(logits, counter):
    return penalize_logits(logits) * 2, counter * 2


def write_temporary(logits, counter):
    temporary = logits * 2
    penalize_logits(temporary)
    return sample_greedy_tokens(temporary), temporary + 1, counter * 2


def write_copies(logits, counter):
    copies = [logits.clone(), logits * 1.0, logits + 0.0]
    for copy in copies:
        penalize_logits(copy)
    return (*copies, counter * 2)


def write_constant(logits, counter):
    temporary, equal_constant = paddle.ones([3, 4]), paddle.ones([3, 4])
    penalize_logits(temporary)
    return temporary * 2 + logits, equal_constant + logits, counter * 2


def write_between_equal_reads(logits, counter):
    state = {"x": logits}
    first_read = logits.abs()
    temporary = penalize_logits(logits)
    second_read = temporary.abs()
    penalize_logits(state["x"])
    return first_read * 2, second_read * 3, temporary.abs() * 4, state["x"].abs() * 5, counter * 2


def penalize_entry(state):
    penalize_logits(state["logits"][0])


def write_logits_in_helper(logits, counter):
    state = {"logits": [logits + 1]}
    penalize_entry(state)
    return sample_greedy_tokens(state["logits"][0]), counter * 2


def write_between_setitems(logits, counter):
    temporary = logits + 1
    temporary[0, 0] = 7.0
    penalize_logits(temporary)
    temporary[1, 1] = 2.0
    return temporary * 2, counter * 2


def write_input_after_setitem(logits, counter):
    logits[0, 0] = 7.0
    penalize_logits(logits)
    return logits * 2, counter * 2


def write_detached_tensor(logits, counter):
    read_before_write = logits.abs().abs()
    penalize_logits(logits.detach())
    return read_before_write, logits * 2, counter * 2


def write_slice(logits, counter):
    penalize_logits(logits[1:3], 2)
    return sample_greedy_tokens(logits), counter * 2


def write_slice_twice(logits, counter):
    view = logits[1:3]
    penalize_logits(penalize_logits(view, 2), 2)
    return view * 2, counter * 2


def write_temporary_and_its_slice(logits, counter):
    temporary = penalize_logits(logits * 2)
    penalize_logits(temporary[1:], 2)
    return temporary * 2, temporary.abs(), counter * 2


def write_each_row(logits, counter):
    for row in range(3):
        penalize_logits(logits[row : row + 1], 1)
    return (counter * 2,)


def write_reshaped_row(logits, counter):
    penalize_logits(logits[1].reshape([2, 2]), 2)
    return logits * 2, counter * 2


def write_logits_in_branch(logits, counter):
    if counter > 1:
        penalize_logits(logits)
    return (sample_greedy_tokens(logits),)


def write_logits_in_branch_without_reading(logits, counter):
    if counter > 1:
        if counter > 2:
            penalize_logits(logits)
    else:
        penalize_logits(logits[:1], 1)
    return (counter * 2,)


def write_constant_in_branch(logits, counter):
    temporary, copy = paddle.ones([3, 4]), logits * 1.0
    if counter > 1:
        penalize_logits(temporary)
        penalize_logits(copy)
    return temporary, copy


def rebind_result_in_branch(logits, counter):
    if counter > 1:
        logits = penalize_logits(logits)
    penalize_logits(logits)
    return (counter * 2,)


def write_branch_result(logits, counter):
    temporary = logits * 2
    read_before_write = logits.abs() + temporary.abs()
    # On Python 3.13, SOT crashes on a graph break inside a call's arguments.
    branch_result = logits if counter > 1 else temporary
    penalize_logits(branch_result)
    return read_before_write, logits * 2, temporary * 2


def write_loop_result(logits, counter):
    temporary = logits
    while counter > 1:
        temporary, counter = temporary * 2, counter - 1
    penalize_logits(temporary)
    return logits * 2, temporary * 2


def write_logits_in_loop(logits, counter):
    while counter > 0:
        penalize_logits(logits)
        counter = counter - 1
    return (sample_greedy_tokens(logits),)


def rebind_result_in_loop(logits, counter):
    while counter > 0:
        if counter != 2:
            logits = penalize_logits(logits)
        counter = counter - 1
    return (counter * 2,)


def write_between_equal_reads_in_loop(logits, counter):
    accumulator, temporary = logits * 3, logits * 2
    while counter > 0:
        accumulator = accumulator + temporary.abs()
        penalize_logits(temporary)
        accumulator = accumulator + temporary.abs() * 2
        temporary, counter = temporary * 2, counter - 1
    return (accumulator * 2,)


def write_after_clone(logits, counter):
    doubled_logits = logits * 2
    raw_logits = doubled_logits.clone()
    penalize_logits(doubled_logits)
    return sample_greedy_tokens(doubled_logits), sample_greedy_tokens(raw_logits), counter * 2


def write_clone_of_temporary(logits, counter):
    temporary = logits * 2
    cloned_logits = temporary.clone()
    dropout_result = paddle.nn.functional.dropout(temporary, training=False)
    penalize_logits(cloned_logits)
    return (
        sample_greedy_tokens(temporary),
        sample_greedy_tokens(cloned_logits),
        sample_greedy_tokens(dropout_result),
        counter * 2,
    )


def write_between_fusible_ops(logits, counter):
    product, scaled_copy = logits @ paddle.ones([4, 4]), logits * 1.0
    penalize_logits(logits)
    return product + logits, scaled_copy, counter * 2


def write_after_detach(logits, counter):
    temporary = logits * 2
    detached_logits = temporary.detach()
    read_before_write = detached_logits.sum(0)
    penalize_logits(temporary)
    return read_before_write, detached_logits.argmax(1), counter * 2


def write_outer_slice_in_branch(logits, counter):
    temporary = logits * 2
    view = temporary[:1]
    if counter > 1:
        penalize_logits(view, 1)
    return (temporary.argmax(1),)


def write_outer_slice_in_loop(logits, counter):
    temporary = logits * 2
    view = temporary[:1]
    for _ in range(counter[0]):
        penalize_logits(view, 1)
    return (temporary.sum(0),)


def write_branch_operand(logits, counter):
    temporary, else_operand = logits * 2, logits * 3
    branch_result = temporary if counter > 1 else else_operand
    penalize_logits(temporary)
    return (branch_result.sum(0),)


def write_clone_from_branch(logits, counter):
    temporary = logits * 2
    branch_result = temporary.clone() if counter > 1 else temporary * 1
    penalize_logits(branch_result)
    return temporary.sum(0), branch_result.sum(0)


def write_detached_temporary(logits, counter):
    temporary = logits * 2
    detached_logits = temporary.detach()
    penalize_logits(detached_logits)
    return temporary * 3, detached_logits * 3, counter * 2


def write_tensor_and_its_detached_alias(logits, counter):
    detached_logits = logits.detach()
    penalize_logits(detached_logits)
    penalize_logits(logits)
    return detached_logits * 3, logits * 3, counter * 2


def write_slice_of_detached_tensor(logits, counter):
    read_before_write = logits.abs()
    penalize_logits(logits.detach()[1:], 2)
    return read_before_write, logits.abs() * 3, counter * 2


def write_nested_reshape_twice(logits, counter):
    row = logits.flatten().unsqueeze(0)
    penalize_logits(row, 1)
    read_between_writes = logits.abs()
    penalize_logits(row, 1)
    return read_between_writes * 2, logits.abs() * 3, counter * 2


def write_nested_slice_twice(logits, counter):
    row = logits[1:][:1]
    penalize_logits(row, 1)
    read_between_writes = logits.abs()
    penalize_logits(row, 1)
    return read_between_writes * 2, logits.abs() * 3, counter * 2


def write_clone_of_columns(logits, counter):
    column_copy = logits[:, :3].clone()
    penalize_logits(column_copy)
    return column_copy * 2, logits * 2, counter * 2


def write_row_suffix(logits, counter):
    penalize_logits(logits[1, 1:].unsqueeze(0), 1)
    return logits * 2, counter * 2


STATIC_MODE_STEPS = [
    write_nested_reshape_twice,
    write_nested_slice_twice,
    write_slice_of_detached_tensor,
    write_clone_of_columns,
    write_after_clone,
    write_clone_of_temporary,
    write_between_fusible_ops,
    write_after_detach,
    write_then_read_logits,
    write_logits_without_reading,
    write_and_use_result,
    write_temporary,
    write_copies,
    write_constant,
    write_between_equal_reads,
    write_logits_in_helper,
    write_detached_tensor,
    write_slice,
    write_slice_twice,
    write_temporary_and_its_slice,
    write_each_row,
    write_row_suffix,
    write_reshaped_row,
]
TO_STATIC_STEPS = [
    write_tensor_and_its_detached_alias,
    write_detached_temporary,
    write_clone_from_branch,
    write_branch_operand,
    write_between_setitems,
    write_logits_in_branch,
    write_logits_in_branch_without_reading,
    write_constant_in_branch,
    rebind_result_in_branch,
    write_input_after_setitem,
    write_branch_result,
    write_loop_result,
    write_logits_in_loop,
    rebind_result_in_loop,
    write_between_equal_reads_in_loop,
]
# SOT rejects these steps: a branch causes a graph break, and a graph returns a slice as a copy.
FULL_GRAPH_STEPS = [write_outer_slice_in_branch, write_outer_slice_in_loop]
