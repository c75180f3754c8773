"""A causal language model from transformers, on padded text."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

PAD = 0


def tiny_gpt2(seed=0):
    """For real work, name transformers.AutoModelForCausalLM.from_pretrained instead."""
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"vocab_size": 128, "bos_token_id": PAD, "eos_token_id": PAD}
    config = GPT2Config(n_positions=64, n_embd=16, n_layer=2, n_head=2, **tokens, **no_dropout)
    torch.manual_seed(seed)
    return GPT2LMHeadModel(config)


class Sums:
    """Lines of different lengths, such as "7+21=28"."""

    def __init__(self, size=48, start=0):
        self.numbers = range(start, start + size)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        first, second = self.numbers[index], 3 ** (self.numbers[index] % 9)
        return {"text": f"{first}+{second}={first + second}"}


def tokenize(samples):
    """One token per character. Padding gets the label -100, so it is not counted."""
    rows = [torch.tensor(list(sample["text"].encode())) for sample in samples]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
    labels = tokens.masked_fill(tokens == PAD, -100)
    return {"input_ids": tokens, "attention_mask": (tokens != PAD).long(), "labels": labels}
