"""What a model computes (`Spec`), and how (`Runtime`)."""

import dataclasses
from typing import Any, Literal

from jax.sharding import Mesh

from jaxft.attention.dispatch import Kernel
from jaxft.models.rope import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """A model's architecture: its sizes and its variant of each part. The defaults are Llama's."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    key_value_heads: int
    head_size: int
    mlp_width: int
    activation: str
    norm_epsilon: float
    rope: Rope
    tied: bool
    window: int | None = None
    padding_token: int | None = dataclasses.field(default=None, compare=False)
    """As in PyTorch, looking it up sends no gradient to the embedding."""
    norm: Literal["rms", "layer"] = "rms"
    head_norm: bool = False
    """Normalise each head's query and key before rotating them."""
    qkv: Literal["separate", "concatenated", "interleaved"] = "separate"
    """Three projections; or one, giving all queries, keys, then values; or one, giving the three per head."""
    mlp: Literal["gated", "gated_fused", "plain"] = "gated"
    residual: Literal["serial", "parallel", "parallel_one_norm"] = "serial"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    encoder_layers: int = 0
    """With any, the model is a T5, which alone reads the fields below."""
    buckets: int = 0
    bucket_reach: int = 0
    """The distance from which all relative positions share the last bucket."""
    scales_output: bool = False
    start_token: int = 0

    def depth(self, path: str) -> int:
        """The number of layers in the stack that `path` belongs to."""
        return self.encoder_layers if path.startswith("encoder_layers.") else self.layers


@dataclasses.dataclass(frozen=True)
class Runtime:
    mesh: Mesh
    dtype: Any
    kernel: Kernel
    remat: str = "full"
