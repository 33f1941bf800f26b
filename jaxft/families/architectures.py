"""Decoder or encoder-decoder: all that follows from which of the two a family is."""

from typing import Any

from jaxft.config.keys import ModelConfig
from jaxft.data.encode import ExampleEncoder
from jaxft.decoding.generator import BaseGenerator, Generator
from jaxft.decoding.seq2seq import Seq2SeqGenerator
from jaxft.errors import UserError
from jaxft.models.base import Model
from jaxft.models.decoder import Decoder
from jaxft.models.spec import Spec
from jaxft.models.t5 import T5


class Architecture:
    """What depends on a model being a decoder or an encoder-decoder. This base class is the decoder."""

    model: type[Model] = Decoder
    generator: type[BaseGenerator] = Generator
    auto_class, peft_task = "AutoModelForCausalLM", "CAUSAL_LM"
    stacks = 1
    """How many stacks of layers the model has."""
    is_causal = True
    """A token depends only on those before it, so examples can share a prefix and a text can be continued."""
    declares_tied = False
    """Whether transformers and peft always take the head for tied, so that only the tensors can tell."""

    def attention_backend(self, name: str) -> str:
        """What to ask the attention package for, given `model.attention`."""
        return name

    def check_evaluation(self, beams: int, passkeys: int) -> None:
        if beams > 1:
            raise UserError("evaluation.beams is for T5. For a decoder, use evaluation.samples.")

    def example_encoder(self, tokenizer: Any, config: ModelConfig, spec: Spec) -> ExampleEncoder:
        return ExampleEncoder(tokenizer, config.max_length, spec.vocabulary, thinking=config.thinking)

    def tie_settings(self, spec: Spec, tied: bool) -> dict[str, bool]:
        """What `config.json` says of a head that is, or is not, the embedding."""
        return {"tie_word_embeddings": tied}


class EncoderDecoder(Architecture):
    model, generator = T5, Seq2SeqGenerator
    auto_class, peft_task = "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"
    stacks, is_causal, declares_tied = 2, False, True

    def attention_backend(self, name: str) -> str:
        if name not in ("auto", "xla"):
            raise UserError(f"model.attention={name} cannot add T5's position bias. Set it to auto.")
        return "xla"

    def check_evaluation(self, beams: int, passkeys: int) -> None:
        if passkeys:
            raise UserError("evaluation.passkeys is for decoders, and this model is a T5.")

    def example_encoder(self, tokenizer: Any, config: ModelConfig, spec: Spec) -> ExampleEncoder:
        if config.chat_template or config.thinking == "on":
            raise UserError(
                "model.chat_template and model.thinking are for decoders, and this model is a T5."
            )
        return ExampleEncoder(tokenizer, config.max_length, spec.vocabulary, spec.start_token)

    def tie_settings(self, spec: Spec, tied: bool) -> dict[str, bool]:
        """For T5 the flag says whether the output is scaled, which only a tied head's is."""
        return dict.fromkeys(("tie_word_embeddings", "scale_decoder_outputs"), spec.scales_output)
