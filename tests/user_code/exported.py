"""Models that a careless export would get wrong, and correct ones that look like them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import anyrank


class Quirky(nn.Module):
    def __init__(self, in_features, num_outputs, quirk):
        super().__init__()
        self.layer, self.quirk = nn.Linear(in_features, num_outputs), quirk
        self.projection = torch.randn(num_outputs) if quirk == "drawn" else 1
        self.temperature = 1.0
        self.register_buffer("shift", None)

    def forward(self, inputs):
        outputs = self.layer(inputs.flatten(1)) * self.projection / self.temperature
        if self.quirk == "filled":
            if self.shift is None:
                self.shift = torch.arange(float(outputs.shape[1]))
            return outputs + self.shift
        if self.quirk == "stateful" and not self.training:
            self.layer.bias.data += 1
        if self.quirk == "annealed" and self.training:
            self.temperature = 0.5
        if self.quirk == "large_batches" and inputs.shape[0] > 20:
            return outputs * 2
        if self.quirk == "traced" and torch.compiler.is_compiling():
            return self.layer(inputs.flatten(1).relu())  # The same on zeros.
        if self.quirk == "sampling" and not self.training:
            return outputs + torch.randn_like(outputs)
        return outputs


def with_more_tokens(path):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def adapted_network(in_features, num_outputs):
    import peft

    layers = [nn.Flatten(), nn.Linear(in_features, 4), nn.BatchNorm1d(4), nn.Linear(4, num_outputs)]
    return peft.get_peft_model(nn.Sequential(*layers), peft.LoraConfig(r=2, target_modules=["1"]))


class Pictures(torch.utils.data.Dataset):
    def __init__(self, root):
        self.paths = sorted(Path(root).glob("*/*.png"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return Image.open(path).convert("RGB"), int(path.parent.name == "dog")


def shrunk(image):
    return torch.from_numpy(np.array(image.resize((4, 4)))).permute(2, 0, 1) / 255


class ShrinksFrozen(anyrank.Callback):
    def after_step(self, run):
        for weight in run.model.parameters():
            if not weight.requires_grad:
                weight.data *= 0.999
