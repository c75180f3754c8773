"""What `anyrank export --format huggingface` writes beside the weights."""

from typing import Any

from ...data.splits import DataInfo
from ..config.schema import Settings
from ..tasks.generating import stop_tokens
from .predict_text import runs_tokenizer


def save_with_tokenizer(model: Any, settings: Settings, info: DataInfo, folder: str) -> str:
    """Returns a sentence on the tokenizer, for a model that reads tokens."""
    config, facts = getattr(model, "config", None), info.text or {}
    has_names = bool(info.classes) and len(info.classes or ()) == getattr(config, "num_labels", 0)
    are_numbers = info.classes == [str(number) for number in range(len(info.classes or ()))]
    if config is not None and has_names and (facts or not are_numbers):
        config.id2label = dict(enumerate(info.classes or ()))
        config.label2id = {name: number for number, name in config.id2label.items()}
    reads_tokens = facts or getattr(model, "main_input_name", None) == "input_ids"
    tokenizer = runs_tokenizer(settings, info, model) if reads_tokens else None
    if facts.get("stop_token") is not None and getattr(model, "generation_config", None):
        model.generation_config.eos_token_id = stop_tokens(model, tokenizer, facts)
    model.save_pretrained(folder)
    if config is not None and has_names and hasattr(model, "peft_config"):
        # Not as config.json, by which transformers would take the folder for a whole model.
        config.to_json_file(f"{folder}/base_config.json")
    if tokenizer is not None:
        if tokenizer.pad_token_id is None and "pad_token_id" in facts:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(facts["pad_token_id"])
        tokenizer.save_pretrained(folder)
        template = " with its chat template" if tokenizer.chat_template else ""
        return f" The tokenizer{template} is there too."
    if reads_tokens:
        return (
            " No tokenizer was found in the run's config, collate function, transforms or dataset, "
            "so none is written: save yours into that folder with tokenizer.save_pretrained."
        )
    return ""
