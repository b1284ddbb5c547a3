"""The parts of FastDeploy 2.6 that the plugin depends on."""

import ast
from collections.abc import Iterator

from serveops.integrations.common.signature_check import PatchTarget

OPS_MODULE = "fastdeploy.model_executor.ops.gpu"
SAMPLER_MODULE = "fastdeploy.model_executor.layers.sample.sampler"
PACKING_OPS = ("get_padding_offset", "speculate_pre_process", "rebuild_padding")

# If the sampler module lacks this function, the plugin leaves the sampler unchanged.
SAMPLE_FUNCTION = PatchTarget(
    SAMPLER_MODULE,
    None,
    {"_sample_from_probs": ("probs", "sampling_metadata", "top_p", "top_k", "topp_seed")},
)
# The sampler module's functions that are replaced if they exist, with their parameter names.
FUNCTION_SIGNATURES = {
    **SAMPLE_FUNCTION.signatures,
    "_random_sample": ("probs", "topp_seed"),
    "_compute_sampling_mask": ("probs", "top_p", "top_k", "top_k_list"),
    "_apply_triton_top_k_top_p": ("logits", "top_p", "top_k", "top_k_list", "return_mask"),
    "min_p_sampling": ("probs", "min_p_arr", "min_p_arr_cpu"),
}
# For each sampler class, the leading parameters of `forward_cuda`.
FORWARD_PARAMETERS = {
    "Sampler": ("self", "logits", "sampling_metadata"),
    "SpeculativeSampler": ("self", "logits", "sampling_metadata", "max_model_len", "share_inputs"),
}
# The methods that receive the softmax of `forward_cuda`, in a parameter named `probs`.
_RECEIVING_METHODS = ("_normal_sample", "_verify_and_sample")
_KNOWN_CONSUMERS = {
    *FUNCTION_SIGNATURES,
    *(f"self.{name}" for name in _RECEIVING_METHODS),
    # The argmax of the logits equals that of the probabilities.
    "paddle.argmax",
    # These functions run only in steps that keep FastDeploy's softmax.
    "_record_logits_diagnostic",
    "self.early_stopper.process",
    "top_p_candidates",
}


def find_unknown_probability_use(class_source: str) -> str | None:
    """Returns a line of a sampler class that would be wrong if its softmax were skipped."""
    for method in ast.walk(ast.parse(class_source)):
        if isinstance(method, ast.FunctionDef) and (
            method.name == "forward_cuda" or method.name in _RECEIVING_METHODS
        ):
            for node in _iterate_unknown_uses(method):
                return class_source.splitlines()[node.lineno - 1].strip()
    return None


def _iterate_unknown_uses(method: ast.FunctionDef) -> Iterator[ast.expr]:
    """Yields each use of probabilities that is not an argument of one of `_KNOWN_CONSUMERS`."""
    variables, known_uses = {"probs"}, set[ast.AST]()
    for node in ast.walk(method):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=function)) if (
                ast.unparse(function) == "F.softmax"
            ):
                variables.add(name)
                known_uses.add(function)
            case ast.Call(func=function) if ast.unparse(function) in _KNOWN_CONSUMERS:
                known_uses.update(node.args, (keyword.value for keyword in node.keywords))
    for node in ast.walk(method):
        match node:
            case _ if node in known_uses:
                pass
            case ast.Name(id=name, ctx=ast.Load()) if name in variables:
                yield node
            case ast.Attribute(value=ast.Name(id="F"), attr="softmax"):
                yield node
