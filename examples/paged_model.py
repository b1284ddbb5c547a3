"""A transformers decoder that runs on packed tokens, over a paged cache, with torch's attention."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

import serveops


@dataclass
class AttentionLayout:
    """The indices of a step's N packed tokens. Attention sees R slots, each with Q queries."""

    cache: Tensor  # [layer, key or value, block, offset in the block, head, feature]
    cache_indices: Tensor  # [N]
    block_table: Tensor  # [R, M]
    queries: Tensor  # [R, Q]: the token of each query. The results of padding queries are dropped.
    outputs: tuple[Tensor, Tensor]  # [N] each: the slot and the query of each token.
    mask: Tensor  # [R, 1, Q * query heads per key head, M * block size]


def compute_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _: None,
    layout: AttentionLayout,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, N, features]` and returns `[1, N, heads, features]`, like transformers."""
    max_len, sliding_window = layout.mask.shape[-1], options.get("sliding_window") or torch.inf
    if max_len > sliding_window:
        raise ValueError(
            f"max_len must be at most the sliding window, {sliding_window}, got {max_len}"
        )
    key_pages, value_pages = layout.cache[module.layer_idx]

    def update_and_gather_cache(pages: Tensor, new_states: Tensor) -> Tensor:
        # Cache index -1 and block -1 select the last block, which is never allocated to a request.
        pages.flatten(0, 1)[layout.cache_indices] = new_states[0].transpose(0, 1)
        return pages[layout.block_table].flatten(1, 2).transpose(1, 2)

    # The query heads that share a key head become additional queries of that key head.
    queries = query[0].transpose(0, 1)[layout.queries].unflatten(2, (key.shape[1], -1))
    attention_output = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2).flatten(2, 3),
        update_and_gather_cache(key_pages, key),
        update_and_gather_cache(value_pages, value),
        layout.mask,
        scale=options["scaling"],
    )
    attention_output = attention_output.unflatten(2, (queries.shape[1], -1)).transpose(1, 2)
    return attention_output[layout.outputs].flatten(1, 2)[None], None


transformers.AttentionInterface.register("by_slot", compute_attention)


class QuantizedLinear(torch.nn.Module):
    """Replaces an LM head with `serveops.lm_head`, whose `k` largest logits are exact."""

    def __init__(self, linear: torch.nn.Linear, k: int) -> None:
        super().__init__()
        if linear.bias is not None:
            raise ValueError(f"linear.bias must be None, got shape {list(linear.bias.shape)}")
        self.weight, self.out_features = linear.weight, linear.out_features
        self.head = serveops.quantize_lm_head(linear.weight.detach())
        self.k = min(k, linear.out_features)

    def forward(self, hidden: Tensor) -> Tensor:
        return serveops.lm_head(hidden, self.head, self.k)


class PagedModel:
    """Wraps a Llama-like model, and replaces its attention with `compute_attention`."""

    takes_media = False

    def __init__(self, model: Any, block_count: int, block_size: int = 16) -> None:
        self.decoder, self.head = model.get_decoder(), model.get_output_embeddings()
        self.decoder.set_attn_implementation("by_slot")
        self.device, self.block_count, self.block_size = model.device, block_count, block_size
        config = self.decoder.config
        self.group = config.num_attention_heads // config.num_key_value_heads
        head_shape = config.num_key_value_heads, self.decoder.layers[0].self_attn.head_dim
        self.cache = self.head.weight.new_zeros(
            config.num_hidden_layers, 2, block_count + 1, block_size, *head_shape
        )

    def admit_request(self, slot: int, token_ids: Tensor, media: dict[str, Tensor]) -> None:
        """Prepares `slot` for a new request. `token_ids` is its prompt, padded with -1."""

    def embed_inputs(self, step: serveops.PackedStep) -> tuple[Tensor, Tensor]:
        """Returns the embeddings and the positions of the packed tokens."""
        return self.decoder.embed_tokens(step.ids), step.positions[None]

    def __call__(
        self, step: serveops.PackedStep, block_table: Tensor, max_query_len: int
    ) -> Tensor:
        """Returns each packed token's hidden state. A slot has at most `max_query_len` tokens."""
        token_indices = torch.arange(len(step.ids), device=self.device)
        starts, token_slots = step.cu_seqlens[:-1], step.batch_ids.long()
        queries = (starts[:, None] + token_indices[:max_query_len]).clamp(
            max=len(token_indices) - 1
        )
        outputs = token_slots, (token_indices - starts[token_slots]).clamp(max=max_query_len - 1)
        keys = torch.arange(block_table.shape[1] * self.block_size, device=self.device)
        is_future_key = (
            keys > step.positions[queries].repeat_interleave(self.group, 1)[:, None, :, None]
        )
        mask = self.cache.new_zeros(is_future_key.shape).masked_fill_(is_future_key, -torch.inf)
        layout = AttentionLayout(self.cache, step.slots, block_table.long(), queries, outputs, mask)
        embeddings, positions = self.embed_inputs(step)
        return self.decoder(
            inputs_embeds=embeddings[None], position_ids=positions, use_cache=False, layout=layout
        ).last_hidden_state[0]


class PagedVisionModel(PagedModel):
    """Qwen2-VL or Qwen2.5-VL, for an engine with `slot_count` slots of `max_len` tokens.

    A request's positions and vision rows are laid out once, like its token ids. A step gathers
    from them by `sources`, so a chunk may end anywhere in an image.
    """

    takes_media = True

    def __init__(self, model: Any, block_count: int, slot_count: int, max_len: int) -> None:
        super().__init__(model, block_count)
        self.model, self.mrope = model, serveops.MRopeConfig.from_hf(model.config)
        self.positions = torch.zeros(slot_count, max_len, 3, dtype=torch.int64, device=self.device)
        self.is_vision = torch.zeros(slot_count, max_len, 1, dtype=torch.bool, device=self.device)
        self.vision = self.cache.new_zeros(slot_count, max_len, self.decoder.config.hidden_size)

    def admit_request(self, slot: int, token_ids: Tensor, media: dict[str, Tensor]) -> None:
        names = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts")
        grids: dict[str, Any] = {name: media.get(name) for name in names}
        # The -1 ids after the prompt get the output's positions.
        self.positions[slot] = serveops.mrope_positions(token_ids, self.mrope, **grids).positions.T
        self.is_vision[slot] = False
        for kind, pixel_key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if pixel_key in media:
                encode_media = getattr(self.model, f"get_{kind}_features")
                rows = encode_media(media[pixel_key], media[f"{kind}_grid_thw"]).pooler_output
                is_placeholder = token_ids == getattr(self.mrope, f"{kind}_token_id")
                self.vision[slot, is_placeholder], self.is_vision[slot, is_placeholder] = (
                    torch.cat(rows),
                    True,
                )

    def embed_inputs(self, step: serveops.PackedStep) -> tuple[Tensor, Tensor]:
        positions, is_vision, vision = (
            serveops.batch_gather(table.flatten(0, 1), step.sources)
            for table in (self.positions, self.is_vision, self.vision)
        )
        return vision.where(is_vision, self.decoder.embed_tokens(step.ids)), positions.T[:, None]
