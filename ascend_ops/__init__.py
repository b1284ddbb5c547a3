"""The serveops kernels for torch-npu tensors, under the names that vLLM-Ascend imports.

Importing this needs no CANN and starts no runtime. The kernels load on the first call, so a process
can still choose its visible devices afterwards.
"""

from serveops import MRopeConfig, VocabShard, check
from serveops.exports import FUNCTIONS
from serveops.integrations.vllm import register

globals().update(FUNCTIONS)
__all__ = ["MRopeConfig", "VocabShard", "check", "register"]
__all__ += list(FUNCTIONS)
