"""How long a workload takes on a target, as a range.

Each pass through the layers takes as long as the slowest of three things: its arithmetic, reading the weights
from a chip's memory, and what the chips send each other. The range comes from the share of each rated speed
that a program reaches. docs/scaling.md has the sources.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxft.config.keys import Config
from jaxft.devices import sharding
from jaxft.devices.targets import Target
from jaxft.models.kv_cache import token_bytes
from jaxft.planning.memory import Footprint
from jaxft.planning.work import Decoding, Rows, Training, Workload
from jaxft.training.step import microbatch_rows
from jaxft.training.throughput import Flops

Range = np.ndarray
"""At best, and at worst."""

# The best is about what MaxText publishes. The worst, a little over half of that, is a judgement.
_SHARE_OF_PEAK = {"gpu": np.array([0.50, 0.27]), "tpu": np.array([0.60, 0.31])}
# None of these has been measured.
_SHARE_OF_A_FLOAT32_PRODUCT = np.array([0.95, 0.50])
_SHARE_OF_BANDWIDTH = np.array([0.85, 0.45])
_HOST_SECONDS_IN_A_DECODING_STEP = np.array([0.003, 0.005])


class Seconds(NamedTuple):
    training: Range
    evaluation: Range
    """Of held-out losses."""
    decoding: Range

    @property
    def hours(self) -> tuple[float, float]:
        low, high = np.sum(self, axis=0) / 3600
        return float(low), float(high)


@dataclasses.dataclass(frozen=True)
class Clock:
    target: Target
    footprint: Footprint

    def basis(self) -> str:
        """What the range rests on, in words."""
        if self.target.is_tpu:
            source = "published figures alone, since jaxft has never run on a TPU"
        elif self._is_float32:
            source = "published figures alone, since jaxft has not been timed in float32 on a GPU"
        else:
            source = "one run on one H200, and on published figures"
        most, least = self._teraflops
        text = f"The range assumes {least:,.0f} to {most:,.0f} TFLOP/s on each chip. It rests on {source}."
        if self.target.chip in self.target.rates:
            return text
        guessed = ", ".join(self.target.rates)
        return f"{text} It spans the known GPUs whose memory is nearest ({guessed}), so name yours instead."

    def run(self, workload: Workload, settled: Config) -> Seconds:
        """`settled` has its remat and microbatches chosen."""
        training = workload.training
        steps = training.steps * self._step(training, settled)
        evaluation, decoding = np.zeros((2, 2))
        if training.prefixes:
            steps += self._forward(training.prefixes)
        if training.sampling:
            decoding += training.steps * self._decode(training.sampling)
        for rows in workload.held_out:
            evaluation += workload.evaluations * self._forward(rows)
        for each in workload.decodings:
            decoding += workload.evaluations * self._decode(each)
        return Seconds(steps, evaluation, decoding)

    def _step(self, training: Training, config: Config) -> Range:
        rows = training.rows
        at_once = microbatch_rows(config, self.footprint.model)
        # A procedure that accumulates leaves out the microbatches that have no row.
        parts = math.ceil(rows.count / at_once) if training.procedure.accumulates else config.train.parts
        flops = self._padded(rows, parts * at_once)
        forward = flops.layers + flops.attention + flops.head
        backward = forward + flops.attention + flops.trained_layers + flops.trained_head
        again = flops.layers if config.model.remat == "full" else 0
        tokens = parts * at_once * rows.length
        gradients = self.footprint.gathered_gradients * (1 - 1 / self.target.chips)
        one_pass = self._pass(forward, parts, tokens)
        update = one_pass + self._pass(backward + again, parts, tokens, sent=parts * gradients)
        return training.updates * update + training.reference_passes * one_pass

    def _forward(self, rows: Rows) -> Range:
        turns = math.ceil(rows.count / self._shards("row"))
        count = turns * self._shards("row")
        flops = self._padded(rows, count)
        return self._pass(flops.layers + flops.attention + flops.head, turns, count * rows.length)

    def _decode(self, decoding: Decoding) -> Range:
        """Each row of chips takes its part of the prompts. An answer gains one token in each step."""
        model = self.footprint.model
        size = dataclasses.replace(decoding.generator, model=model).size_for(decoding.prompts)
        shards = self._shards("row")
        busy = min(shards, len(decoding.prompts))
        prefill = decoding.prefill
        per_token = prefill.flops.layers / prefill.tokens
        gathers = not self.footprint.decoding_copy(self.target.capacity - self.footprint.state)

        def steps(count: float, width: int, more_flops: float) -> Range:
            tokens = count * width * shards
            flops = tokens * per_token + more_flops
            running = self._pass(flops, count, tokens, read=count * size.cache_bytes, gathers=gathers)
            return running + count * _HOST_SECONDS_IN_A_DECODING_STEP

        wide = math.ceil(prefill.tokens / busy / size.widest_step)
        narrow = math.ceil(decoding.answers / busy / size.slots) * decoding.answer_length
        head = 2 * model.spec.vocabulary * model.spec.width * narrow * size.usual_step * shards
        prompts = steps(wide, size.widest_step, prefill.flops.attention * shards / busy)
        return prompts + steps(narrow, size.usual_step, head)

    def _pass(
        self,
        flops: float,
        turns: float,
        tokens: float,
        *,
        sent: float = 0,
        read: float = 0,
        gathers: bool = True,
    ) -> Range:
        """All chips take `tokens` through the layers in `turns`. `sent` and `read` add bytes on each."""
        model = self.footprint.model
        weights = turns * self.footprint.gathered_weights
        own_tokens = tokens / self._shards("row")
        if gathers:
            sent += weights * (1 - 1 / self._shards("width"))
        # Under `mesh.tensor`, a layer sums two outputs, each of which goes out and comes back.
        summed = 4 * model.spec.layers * model.spec.width * model.runtime.dtype.itemsize
        sent += own_tokens / self._shards("token") * summed * (1 - 1 / self._shards("heads"))
        sent += own_tokens * token_bytes(model.spec, model.runtime) * (1 - 1 / self._shards("token"))
        chips = self.target.rates.values()
        computing = flops / 1e12 / self.target.chips / self._teraflops
        reading = (weights + read) / 1e9 / _span([chip.memory for chip in chips])
        sending = sent / 1e9 / _span([chip.links for chip in chips])
        return np.maximum(computing, np.maximum(reading, sending) / _SHARE_OF_BANDWIDTH)

    @property
    def _is_float32(self) -> bool:
        return self.footprint.model.runtime.dtype == np.float32

    @property
    def _teraflops(self) -> Range:
        """What a program reaches on one chip."""
        chips = self.target.rates.values()
        if self._is_float32:
            return _SHARE_OF_A_FLOAT32_PRODUCT * _span([chip.float32_teraflops for chip in chips])
        speeds = [chip.teraflops * chip.efficiency for chip in chips]
        return _SHARE_OF_PEAK[self.target.platform] * _span(speeds)

    @staticmethod
    def _padded(rows: Rows, count: int) -> Flops:
        """What `count` rows cost. The matrices run on every place, and an empty row's chip has to wait."""
        places = count * rows.length / rows.tokens
        waits = count / rows.count
        flops = rows.flops
        return Flops(
            layers=flops.layers * places,
            attention=flops.attention * waits,
            head=flops.head * waits,
            trained_layers=flops.trained_layers * places,
            trained_head=flops.trained_head * waits,
        )

    def _shards(self, axis: str) -> int:
        return sharding.shard_count(self.footprint.model.runtime.mesh, axis)


def _span(speeds: Sequence[float]) -> Range:
    return np.array([max(speeds), min(speeds)])
