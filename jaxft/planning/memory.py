"""What a chip holds at the peak of a step or of scoring, by arithmetic on shapes.

Weights, optimizer state, inputs and caches are counted exactly. What a layer and the head need while they run
is up to the compiler, so that is counted as the arrays that their backward passes have in hand at once.
docs/results.md compares the sums with the compilers' own.
"""

import dataclasses
import functools
import math

import jax

from jaxft.config.keys import Config
from jaxft.data.constant import ConstantStream
from jaxft.decoding.generator import DecodingSize
from jaxft.decoding.placement import WeightPlacement
from jaxft.devices import sharding
from jaxft.devices.memory import Room
from jaxft.models.base import ByLayer, Model, Weights, is_expert, is_stacked
from jaxft.models.losses import TARGETS_ON_A_DEVICE
from jaxft.models.spec import Spec
from jaxft.training import sizing
from jaxft.training.step import Procedure, microbatch_rows

_FLOAT32 = 4
_DELTA_CHUNK = 128


@dataclasses.dataclass(frozen=True)
class _Layers:
    """A stack of like layers."""

    spec: Spec
    count: int
    paths: list[str]
    """Those of its matrices."""


class Footprint:
    """Bytes on each chip, for one model on one mesh. `rows` are always those that one chip has a part of."""

    def __init__(self, config: Config, model: Model) -> None:
        self.model = model
        self.state = sizing.state_bytes(config, model)
        self._mesh = model.runtime.mesh
        self._number = model.runtime.dtype.itemsize
        self._parameters = model.parameters()
        self._trainable = model.abstract_trainable()
        self._weights = model.abstract_frozen() | self._trainable
        self._placement = WeightPlacement(model)
        self._stacks = self._find_stacks()

    def measure(self, config: Config, model: Model, procedure: Procedure, room: Room) -> sizing.Memory:
        """Takes the place of `sizing.measure`, which compiles."""
        rows = microbatch_rows(config, model) // self._shards("row")
        length = procedure.row_length
        stored_keys = procedure.stream.keys_in_a_row if isinstance(procedure.stream, ConstantStream) else 0
        leaves = jax.tree.leaves(procedure.abstract_inputs(config, model, room))
        inputs = [each for each in leaves if each.shape]
        peak = (
            self.state
            + sharding.bytes_on_a_device(inputs)  # With any stored prefixes and reference weights.
            + self._gradients(accumulates=procedure.accumulates or config.train.parts > 1)
            + self._saved(config.model.remat, rows, length)
            + self._together(
                self._layer(rows, length, stored_keys, trains=True), self._head(rows, length, trains=True)
            )
        )
        return sizing.Memory(self.state, int(peak), room.capacity, is_estimate=True)

    def held_out_loss(self, length: int) -> float:
        """What a forward pass on one row for each chip adds to the weights."""
        return self._together(self._layer(1, length, 0, trains=False), self._head(1, length, trains=False))

    def decoding(self, size: DecodingSize, free: int) -> float:
        """What decoding adds to the weights, when they leave `free` bytes."""
        return self.decoding_copy(free) + size.cache_bytes + self.held_out_loss(size.widest_step)

    def decoding_copy(self, free: int) -> int:
        """The weights that decoding gathers beforehand. 0 if it need not, or has no room to."""
        return self._placement.planned(self._weights, free)[1]

    @functools.cached_property
    def gathered_weights(self) -> int:
        """The layers' weights as a chip uses them: whole, but for `mesh.tensor`."""
        return self._gathered(self._weights)

    @functools.cached_property
    def gathered_gradients(self) -> int:
        return self._gathered(self._trainable)

    def _gathered(self, weights: Weights) -> int:
        return sum(
            sharding.bytes_on_a_device(array) * self._parts_to_gather(path)
            for path, array in weights.items()
            if is_stacked(path)
        )

    def _gradients(self, *, accumulates: bool) -> int:
        """A microbatch's, and any sum over microbatches."""
        return sharding.bytes_on_a_device(self._trainable) * (2 if accumulates else 1)

    def _saved(self, remat: str, rows: int, length: int) -> float:
        """What the forward pass keeps of all layers, for the backward pass."""
        total = 0.0
        for layers in self._stacks:
            spec = layers.spec
            own = spec.width * self._number  # The layer's input.
            if not (spec.delta or spec.encoder_layers):  # Attention's output and its log-sum-exp.
                own += spec.heads * (spec.head_size * self._number + _FLOAT32) // self._shards("heads")
            if remat == "dots":
                own += self._products(layers) * self._number
            elif remat == "none":
                own += self._working(spec, length)
            total += layers.count * own
        return total * self._tokens(rows, length)

    def _products(self, layers: _Layers) -> int:
        """The outputs of a layer's matrices for one token. Experts compute theirs again."""
        is_unread = not layers.spec.normalises_outputs  # The last product then only joins the residual.
        return sum(
            self._gathered_shape(path)[1]
            for path in layers.paths
            if not (is_expert(path) or path.endswith(".lora_b"))
            and not (is_unread and path.endswith(".mlp.down.weight"))
        )

    def _layer(self, rows: int, length: int, stored_keys: int, *, trains: bool) -> float:
        """The largest layer while it runs. Without gradients it has half of the arrays."""

        def needs(layers: _Layers) -> float:
            spec = layers.spec
            arrays = self._working(spec, length) * self._tokens(rows, length)
            if stored_keys or self._shards("token") > 1:  # The whole row's keys and values, and gradients.
                heads = math.ceil(spec.key_value_heads / self._shards("heads"))
                arrays += 4 * rows * (stored_keys + length) * heads * spec.head_size * self._number
            weights = sum(self._in_use(path, trains=trains) for path in layers.paths) / layers.count
            return weights + (arrays if trains else arrays / 2)

        return max(map(needs, self._stacks))

    def _working(self, spec: Spec, length: int) -> float:
        """The bytes for each token in a layer's backward pass."""
        split = self._shards("heads")
        # The residual and its normed form, each with a gradient.
        numbers = 4.0 * spec.width
        # The MLP's products, their gradients, and the input of its last matrix.
        wide = 3 if spec.mlp == "plain" else 5
        if not spec.experts or spec.experts.beside != "nothing":
            numbers += wide * spec.mlp_width / split
        if spec.experts:  # Each pick has its own copy of the token, and of its gradient.
            numbers += spec.experts.active * (2 * spec.width + wide * spec.experts.width)
        if delta := spec.delta:
            # All in float32 and with gradients: the convolution's three stages, four arrays of values, and
            # four square matrices for each chunk and head.
            floats = 2 * (3 * delta.channels + 4 * delta.value_heads * (delta.value_size + _DELTA_CHUNK))
            return numbers * self._number + floats * _FLOAT32 / split
        # Queries, outputs, keys and values, each with a gradient.
        numbers += 4 * (spec.heads + spec.key_value_heads) * spec.head_size / split
        # T5's attention is dense: it has the bias, the weights and their gradient for every pair.
        floats = 3 * spec.heads * length if spec.encoder_layers else 0
        return numbers * self._number + floats * _FLOAT32 / split

    def _head(self, rows: int, length: int, *, trains: bool) -> float:
        """The whole rows' last states, one chunk of logits, the gradients of both, and the head's matrix."""
        path = self.model.stored_at("head.weight")
        vocabulary, width = self._gathered_shape(path)
        chunk = min(TARGETS_ON_A_DEVICE[sharding.platform(self._mesh)], self._tokens(rows, length))
        arrays = 2 * (rows * length * width * self._number + chunk * vocabulary * _FLOAT32)
        return arrays + self._in_use(path, trains=trains)

    def _together(self, layer: float, head: float) -> float:
        """The two never run at once. Only the GPU compiler's figures show that they share their memory."""
        return max(layer, head) if sharding.platform(self._mesh) == "gpu" else layer + head

    def _in_use(self, path: str, *, trains: bool) -> int:
        """A weight's copy that is gathered, unpacked or cut from its stack, and its whole gradient."""
        stands_alone = not is_stacked(path) or isinstance(self._weights[path], ByLayer)
        if stands_alone and self._parts_to_gather(path) == 1 and path not in self._trainable:
            return 0
        has_gradient = trains and path in self._trainable
        return math.prod(self._gathered_shape(path)) * (self._number + has_gradient * _FLOAT32)

    def _gathered_shape(self, path: str) -> list[int]:
        parameter = self._parameters[path]
        sizes = zip(parameter.axes, parameter.shape, self._own_shape(path), strict=True)
        return [whole if axis in ("width", "rank") else own for axis, whole, own in sizes]

    def _own_shape(self, path: str) -> tuple[int, ...]:
        parameter = self._parameters[path]
        return parameter.sharding.shard_shape(parameter.shape)

    def _parts_to_gather(self, path: str) -> int:
        return math.prod(self._gathered_shape(path)) // math.prod(self._own_shape(path))

    def _tokens(self, rows: int, length: int) -> float:
        return rows * length / self._shards("token")

    def _shards(self, axis: str) -> int:
        return sharding.shard_count(self._mesh, axis)

    def _find_stacks(self) -> list[_Layers]:
        spec = self.model.spec
        paths: dict[str, list[str]] = {}
        for path, parameter in self._parameters.items():
            if parameter.is_layer_matrix:
                paths.setdefault(path.partition(".")[0], []).append(path)
        return [
            _Layers(spec.stacks[name].spec if name in spec.stacks else spec, len(spec.layers_of(name)), own)
            for name, own in paths.items()
        ]
