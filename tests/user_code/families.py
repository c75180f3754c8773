"""Small untrained models of other libraries, with data that fits each."""

import timm
import torch
import torchvision
import transformers

_TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "vocab_size": 20,
}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 20}
MODELS = {
    "shufflenet": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3),
    "squeezenet": lambda: torchvision.models.squeezenet1_1(num_classes=3),
    "swin": lambda: torchvision.models.SwinTransformer(
        [4, 4], 8, [1, 1], [1, 2], [2, 2], num_classes=3
    ),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=3),
    "vit": lambda: timm.create_model("test_vit", num_classes=3, img_size=32),
    "bert": lambda: transformers.BertForSequenceClassification(
        transformers.BertConfig(**_TINY, num_labels=3)
    ),
    "roberta": lambda: transformers.RobertaForMaskedLM(transformers.RobertaConfig(**_TINY)),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TINY)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(**_T5, decoder_start_token_id=0)
    ),
}


def model(family):
    return MODELS[family]()


def samples(family):
    generator = torch.Generator().manual_seed(1)
    if family not in ("bert", "roberta", "llama", "t5"):
        return [(torch.randn(3, 32, 32, generator=generator), n % 3) for n in range(48)]
    rows = torch.randint(3, 20, (48, 6), generator=generator)
    counted = [row.masked_fill(torch.arange(6) > 1 + n % 5, -100) for n, row in enumerate(rows)]
    labels = [n % 3 for n in range(48)] if family == "bert" else counted
    return [{"input_ids": row, "labels": own} for row, own in zip(rows, labels, strict=True)]
