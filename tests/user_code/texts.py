"""Tiny language models from transformers with their default settings, and texts for them."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

_SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}


def llama(dtype="float32", lora=False):
    config = transformers.LlamaConfig(**_SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    if lora:
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    return model


def mixtral():
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**_SIZES, **routing))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=32, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def llama_with_head(outputs):
    config = transformers.LlamaConfig(**_SIZES, num_labels=outputs, pad_token_id=0)
    return transformers.LlamaForSequenceClassification(config)


def pad_with_label(samples, dtype):
    batch = pad(samples)
    return {**batch, "labels": (batch["input_ids"][:, 0] % 3).to(getattr(torch, dtype))}


def token_lists():
    """From 2 to 8 tokens. The first has two."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(1, 32, [2 + n % 7], generator=generator).tolist() for n in range(41)]


def as_sample(tokens):
    return {"input_ids": tokens, "labels": tokens}


def samples():
    return list(map(as_sample, token_lists()))


def pad(samples):
    tokens = pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


class Listed(torch.nn.Embedding):
    """Takes a list with an item for each sample, and returns its own loss."""

    def __init__(self):
        super().__init__(32, 3)

    def forward(self, lists):
        return torch.stack([self.weight[tokens].square().mean() for tokens in lists]).mean()


def as_list(samples):
    return samples
