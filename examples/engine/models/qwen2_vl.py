"""Qwen2-VL: Qwen2 with MRoPE, after a vision tower that turns images into embeddings."""

from hashlib import sha256
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import opreg

from ..request import ImagePrompt
from .llama import Llama


class Qwen2VL(Llama):
    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.whole_config, self.tower = source.config, source.model.visual
        self.tower_rope = opreg.RotaryEmbedding.from_config(source.config, layer_type="vision").to(self.device)

    @torch.inference_mode()
    def see(self, prompt: list[int], pixel_values: Tensor, image_grid_thw: Tensor) -> ImagePrompt:
        """Join a prompt with the processor's results for its images."""
        tokens, grids = torch.tensor(prompt, device=self.device), image_grid_thw.tolist()
        positions, delta = opreg.mrope_positions(self.whole_config, tokens, grids)
        embeddings = self.embed(tokens)
        embeddings[tokens == self.whole_config.image_token_id] = self.features(pixel_values.to(self.device), grids)
        digest = sha256(repr(grids).encode() + pixel_values.float().cpu().numpy().tobytes()).digest()
        return ImagePrompt(embeddings, positions, delta, digest)

    def features(self, patches: Tensor, grids: list[list[int]]) -> Tensor:
        """The tower. Its attention is opreg's, within each image; its LayerNorms and MLPs stay transformers'."""
        images = [self.patch_positions(rows, columns) for frames, rows, columns in grids for _ in range(frames)]
        positions = torch.cat(images).T.to(self.device)
        bounds = torch.tensor([0, *accumulate(map(len, images))], device=self.device)
        x = self.tower.patch_embed(patches)
        for block in self.tower.blocks:
            q, k, v = block.attn.qkv(block.norm1(x)).view(len(x), 3, -1, self.tower_rope.head_size).unbind(1)
            q, k = self.tower_rope(positions, q, k)
            x = x + block.attn.proj(opreg.attention(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds).flatten(1))
            x = x + block.mlp(block.norm2(x))
        merged: Tensor = self.tower.merger(x)
        return merged

    def patch_positions(self, rows: int, columns: int) -> Tensor:
        """Each patch's row and column, [patches, 2]. The patches that merge into one token are adjacent."""
        side = self.tower.spatial_merge_size
        grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        return grid.view(rows // side, side, columns // side, side, 2).transpose(1, 2).reshape(-1, 2)
