"""Seeds for batches in which no request has one."""

import torch

from serveops.integrations.common.generators import advance_generator


def draw_seed(device: torch.device) -> int | torch.Tensor:
    """Returns a seed for `sample`, and advances torch's generator of `device`.

    Like SGLang, this relies on that generator having one state on all ranks. Reading a CUDA
    generator's state on the host saves a kernel launch, but a captured graph would repeat the seed.
    """
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return torch.randint(2**63 - 1, (1,), device=device)
    seed_and_step = advance_generator(torch.cuda.default_generators[device.index])
    return abs(hash(seed_and_step))  # Hashes of ints are not randomized.
