"""Tiny tokenizers and models in folders, rows for them, and their tokens as made by hand."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch.nn.utils.rnn import pad_sequence

from tests.plain import PLAIN

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<end>", "<user>", "<assistant>", "<system>"]
PAD, BOS, EOS, _, END, USER, ASSISTANT, _ = range(len(SPECIAL))
LETTERS = "abcdefgh \n:"
VOCABULARY = {token: number for number, token in enumerate([*SPECIAL, *LETTERS, " a"])}
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_SIZES = {"vocab_size": len(VOCABULARY), "pad_token_id": PAD, "eos_token_id": EOS}
_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
_DECODER = {**_LAYERS, "num_hidden_layers": 2, "initializer_range": 0.2, "bos_token_id": BOS}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "llama": {**_DECODER, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "mistral": {**_DECODER, "num_key_value_heads": 2, "sliding_window": 5},
    "cohere": {**_DECODER, "logit_scale": 0.5},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "bos_token_id": BOS},
    "t5": {**_T5, "decoder_start_token_id": PAD},
    "bert": {**_LAYERS, **_NO_DROPOUT, "num_hidden_layers": 1, "initializer_range": 0.2},
}


def tokenizer(template=TEMPLATE, frame="<s> $A"):
    """One token for each letter, and one more for a space and an "a"."""
    made = Tokenizer(models.BPE(VOCABULARY, [(" ", "a")], unk_token="<unk>"))
    made.pre_tokenizer, made.decoder = pre_tokenizers.Split("\0", "isolated"), decoders.Fuse()
    made.post_processor = processors.TemplateProcessing(
        frame, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    made.add_special_tokens(SPECIAL)
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, chat_template=template, **names
    )


def save_base(folder, kind):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **CONFIGS[kind])
    heads = {"t5": transformers.AutoModelForSeq2SeqLM, "bert": transformers.AutoModel}
    heads.get(kind, transformers.AutoModelForCausalLM).from_config(config).save_pretrained(folder)
    frames = {"t5": "$A </s>", "bert": "<s> $A </s>"}
    tokenizer(frame=frames.get(kind, "<s> $A")).save_pretrained(folder)
    return folder


def ids(text):
    """For text without a space before an "a"."""
    return [VOCABULARY[letter] for letter in text]


def word(number):
    """From one to six letters."""
    return "".join("abcdefgh"[(number * 7 + place**2) % 8] for place in range(1 + number % 6))


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def chat_rows(count=41, start=0, repeats=1):
    turns = [[word(n + 5 * k) * repeats for k in range(2 + n % 3 // 2 * 2)] for n in range(99)]
    return [{"messages": chat(*own)} for own in turns[start : start + count]]


def by_hand(row):
    """A chat's tokens and labels under TEMPLATE."""
    tokens, labels = [BOS], [-100]
    for message in row["messages"]:
        said, is_learnt = [*ids(message["content"]), END], message["role"] == "assistant"
        tokens += [ASSISTANT if is_learnt else USER, *said, *ids("\n")]
        labels += [-100, *(said if is_learnt else [-100] * len(said)), -100]
    return {"input_ids": tokens, "labels": labels}


def pad(samples):
    tokens, labels = ([torch.tensor(s[key]) for s in samples] for key in ("input_ids", "labels"))
    tokens = pad_sequence(tokens, True, PAD)
    labels = pad_sequence(labels, True, -100) if labels[0].dim() else torch.stack(labels)
    return {"input_ids": tokens, "attention_mask": (tokens != PAD).long(), "labels": labels}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def on_text(base, path, *more, data="text"):
    """The overrides of tests.plain's loop, on all of a file, with the cache beside it."""
    source = [f"data={data}", f"data.root={base.parent}", "data.val_fraction=0"]
    source += [f"data.path={path}"] if path else []
    usual = ["trainer.micro_batch_size=null", "trainer.clip_grad_norm=null"]
    return ["model=huggingface", f"model.path={base}", *source, *PLAIN, *usual, *more]
