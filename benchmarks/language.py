"""`python -m benchmarks.language [SIDE…]`: a LoRA chat fine-tune, against TRL and transformers.

Every side trains one epoch in fp32 on the CPU, on the same chats in the same order, and counts the
assistant's tokens. The epoch is timed from its first step to its last. It downloads the model.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import anyrank

from .measure import Figures, Script

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHATS, _BATCH = 24, 8
_FAST = {"activation_checkpointing": False}
_TRL: dict[str, dict[str, Any]] = {
    "trl": {},
    "trl-singly": _FAST | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": _BATCH},
    "trl-padding-free": _FAST | {"padding_free": True, "max_length": None},
    "trl-packing": _FAST
    | {"packing": True, "max_length": 512, "per_device_train_batch_size": 1}
    | {"gradient_accumulation_steps": 2},
}
SIDES = ("anyrank", *_TRL, "trainer")
# SmolLM2's own template, with the marks that TRL needs to find the assistant's turns.
_TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
_MARKED_TURN = (
    "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{message['content'] + '<|im_end|>'}}{% endgeneration %}"
    "{% else %}{{message['content'] + '<|im_end|>'}}{% endif %}{{'\n'}}"
)


def write_chats(path: Path) -> None:
    """Passages of Python's manual, with the log-normal lengths of instruction data."""
    words, draws = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)

    def passage(usual: int) -> str:
        length = min(round(usual * draws.lognormvariate(0, 0.8)) + 1, 5 * usual)
        return " ".join(words[(start := draws.randrange(len(words) - length)) : start + length])

    with path.open("w") as file:
        for _ in range(_CHATS):
            turns = [("user", 12), ("assistant", 36)] * draws.choice([1, 1, 1, 2])
            messages = [{"role": role, "content": passage(usual)} for role, usual in turns]
            print(json.dumps({"messages": messages}), file=file)


class Clock:
    def start(self) -> None:
        self._start = time.perf_counter(), time.process_time()

    def read(self) -> None:
        self.figures = {"epoch_s": time.perf_counter() - self._start[0]}
        self.figures["cpu_s"] = time.process_time() - self._start[1]


CLOCK = Clock()


class Timing(anyrank.Callback):
    def on_start(self, run: Any) -> None:
        CLOCK.start()

    def after_step(self, run: Any) -> None:
        CLOCK.read()


def with_anyrank(chats: Path, *more: str) -> Figures:
    keys = ["model=huggingface", f"model.path={MODEL}", "+model.lora.r=8", "data=text"]
    keys += [f"data.path={chats}", f"data.root={chats.parent}", "data.val_fraction=0"]
    keys += ["data.shuffle=false", "trainer.max_epochs=1", "trainer.log_every=1"]
    keys += ["trainer.precision=fp32", "trainer.device=cpu", "trainer.plot=false"]
    keys += [f"+callbacks.timing._target_={__name__}.Timing", f"run_dir={chats.parent / 'run'}"]
    lines = anyrank.train([*keys, *more]).history()
    return {"first_loss": lines[0]["train/loss"], "tokens": lines[-1]["train/tokens"]}


def with_hugging_face(side: str, chats: Path) -> Figures:
    import datasets
    import peft
    import transformers

    class Timed(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            CLOCK.start()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            CLOCK.read()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = tokenizer.chat_template.replace(_TURN, _MARKED_TURN)
    rows = [json.loads(line) for line in chats.read_text().splitlines()]
    samples = [_masked(tokenizer, row["messages"]) for row in rows]
    lora = peft.LoraConfig(r=8, task_type="CAUSAL_LM")
    common = {"output_dir": str(chats.parent / "run"), "use_cpu": True, "bf16": False}
    common |= {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "report_to": []}
    common |= {"train_sampling_strategy": "sequential"}
    if side == "trainer":
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
        trainer = transformers.Trainer(
            peft.get_peft_model(model, lora),
            transformers.TrainingArguments(**common),
            transformers.DataCollatorForSeq2Seq(tokenizer),
            samples,
        )
    else:
        import trl

        trainer = trl.SFTTrainer(
            MODEL,
            trl.SFTConfig(**common, assistant_only_loss=True, **_TRL[side]),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=lora,
        )
    trainer.add_callback(Timed())
    trainer.train()
    tokens = sum(label != -100 for own in samples for label in own["labels"])
    return {"first_loss": trainer.state.log_history[0]["loss"], "tokens": tokens}


def _masked(tokenizer: Any, messages: Any) -> dict[str, list[int]]:
    found = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
    return {"input_ids": found["input_ids"], "labels": [n if it else -100 for n, it in pairs]}


def run_side(side: str, *more: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_chats(chats := Path(folder, "chats.jsonl"))
        found = with_anyrank(chats, *more) if side == "anyrank" else with_hugging_face(side, chats)
    print(f"\n{json.dumps(found | CLOCK.figures)}")


def compare(sides: list[str]) -> None:
    """anyrank runs first and last, so that a drift of the machine shows."""
    print("side               tokens/s  per CPU s  peak MB  first loss | anyrank's speed, memory")
    ours: Figures = {}
    for side in ["anyrank", *sides, "anyrank"]:
        own = Script(["-m", "benchmarks.language", "--side", side])()
        ours = ours or own
        assert own["tokens"] == ours["tokens"]
        print(
            f"{side:<18}{own['tokens'] / own['epoch_s']:>9.1f}{own['tokens'] / own['cpu_s']:>11.1f}"
            f"{own['peak_mb']:>9.0f}{own['first_loss']:>12.6f} | "
            f"{own['epoch_s'] / ours['epoch_s']:.2f}× ({own['cpu_s'] / ours['cpu_s']:.2f}× by CPU "
            f"time), {ours['peak_mb'] / own['peak_mb']:.2f}×",
            flush=True,
        )
    print("trl-packing forms other batches, so its first loss is of other samples.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        run_side(*sys.argv[2:])
    else:
        compare(sys.argv[1:] or list(SIDES[1:]))
