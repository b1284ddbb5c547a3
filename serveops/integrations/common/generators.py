"""Takes seeds from a torch device generator on the host, with no kernel launch."""

from typing import Any

# torch requires an offset to be a multiple of this. vllm-ascend's model runner also subtracts it
# from the offset when it discards a token.
_OFFSET_PER_SAMPLE = 4


def advance_generator(generator: Any) -> tuple[int, int]:
    """Returns the generator's seed, and the number of samples that it had before this call."""
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_PER_SAMPLE)
    return generator.initial_seed(), offset // _OFFSET_PER_SAMPLE
