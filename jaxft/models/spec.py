"""What a model computes (`Spec`), and how (`Runtime`)."""

import dataclasses
from typing import Any, Literal

from jax.sharding import Mesh

from jaxft.attention.dispatch import Kernel
from jaxft.models.nf4 import Quantization
from jaxft.models.rope import Rope


@dataclasses.dataclass(frozen=True)
class LayerKind:
    """What may differ between a model's layers."""

    window: int | None = None
    """A query sees only keys that are fewer than this many positions back."""
    rope: Rope | None = None
    """Replaces the spec's, and has the same size."""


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
    pattern: tuple[LayerKind, ...] = (LayerKind(),)
    """The kinds of the layers in order, repeated as often as there are layers."""
    padding_token: int | None = dataclasses.field(default=None, compare=False)
    """As in PyTorch, looking it up sends no gradient to the embedding."""
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    normalises_inputs: bool = True
    normalises_outputs: bool = False
    """These two place the norms around attention and the MLP."""
    head_norm: Literal["none", "each", "together"] = "none"
    """How the heads' queries and keys are normalised before they rotate."""
    qkv: Literal["separate", "concatenated", "interleaved"] = "separate"
    """Three projections; or one, giving all queries, keys, then values; or one, giving the three per head."""
    mlp: Literal["gated", "gated_fused", "plain"] = "gated"
    residual: Literal["serial", "parallel", "parallel_one_norm"] = "serial"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    attention_scale: float | None = None
    attention_cap: float | None = None
    """The scale and the soft cap of `Mask`."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    quantization: Quantization | None = dataclasses.field(default=None, compare=False)
    encoder_layers: int = 0
    """With any, the model is a T5, which alone reads the fields below."""
    buckets: int = 0
    bucket_reach: int = 0
    """The distance from which all relative positions share the last bucket."""
    scales_output: bool = False
    start_token: int = 0

    @property
    def layer_kinds(self) -> list[LayerKind]:
        return [self.pattern[index % len(self.pattern)] for index in range(self.layers)]

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The layers' different windows."""
        return tuple(dict.fromkeys(kind.window for kind in self.layer_kinds))

    def depth(self, path: str) -> int:
        """The number of layers in the stack that `path` belongs to."""
        return self.encoder_layers if path.startswith("encoder_layers.") else self.layers


@dataclasses.dataclass(frozen=True)
class Runtime:
    mesh: Mesh
    dtype: Any
    kernel: Kernel
    remat: str = "full"
