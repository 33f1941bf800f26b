"""Tiny T5s with every tensor randomised."""

import string

import numpy as np
import tiny
import torch
import transformers
from sequences import VOCABULARY, random_ids

from jaxft.data.corpus import TokenSequence
from jaxft.data.pack import pack, trim_targets

START, EOS = 0, 1
VERSIONS = {"1.0": {}, "1.1": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}}


def save_model(folder, version="1.0", **options):
    shape = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 12, "d_ff": 48, "num_heads": 4}
    shape |= {"num_layers": 3, "num_decoder_layers": 2, "dropout_rate": 0.0, "decoder_start_token_id": START}
    shape |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    config = transformers.T5Config(**shape | VERSIONS[version] | options)
    model = transformers.T5ForConditionalGeneration(config)
    if version == "1.1":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    tiny.randomise(model).save_pretrained(folder)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *":=.,*>"]
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(folder)
    return folder


def load_torch(folder):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32).eval()


def pairs(*lengths):
    return [
        ([*random_ids(source, seed), EOS], [*random_ids(answer, seed + 50), EOS])
        for seed, (source, answer) in enumerate(lengths)
    ]


def sequence(source, answer):
    ids = np.array([*source, START, *answer], np.int32)
    return TokenSequence(ids, np.arange(len(ids)) > len(source))


def torch_outputs(model, source, answer):
    source = torch.tensor([source])
    return model(input_ids=source, attention_mask=torch.ones_like(source), labels=torch.tensor([answer]))


def torch_generate(model, source, count, **options):
    source = torch.tensor([source])
    ids = model.generate(
        input_ids=source, attention_mask=torch.ones_like(source), max_new_tokens=count, **options
    )
    ids = ids[0, 1:].tolist()
    return ids[: ids.index(EOS)] if EOS in ids else ids


PAIRS = pairs((40, 30), (3, 1), (17, 6), (1, 9))


def packed(examples=PAIRS, rows=([[0], [1]], [[2], [3]]), length=96):
    return trim_targets(pack([sequence(*pair) for pair in examples], rows, length, len(rows) + 1)[0], 64)


def torch_logits(model, examples=PAIRS):
    with torch.no_grad():
        return np.concatenate([torch_outputs(model, *pair).logits[0] for pair in examples])
