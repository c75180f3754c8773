"""Text on a GPU: no step waits for it, and attention that takes half precision alone gets that."""

import pytest
import speakers
import torch
import transformers
from torch.nn import functional as F

import anyrank
from anyrank.general_util.errors import UserError
from anyrank.trainer.loop import auto
from tests import chats, standin
from tests.plain import assert_has_weights
from tests.support import extended
from tests.trainer.tasks.test_token_trials import config

pytestmark = pytest.mark.gpu
CUDA = "trainer.device=cuda"
ROWS = {
    "chats": chats.chat_rows(64),
    "pairs": [{"prompt": chats.word(n), "completion": chats.word(n + 3)} for n in range(64)],
    "classes": [{"text": chats.word(n), "mood": "ab"[n % 2]} for n in range(64)],
}


@pytest.mark.skipif(not standin.IS_ACTIVE, reason="a real GPU counts nothing")
@pytest.mark.parametrize(
    ("kind", "rows", "option"),
    [
        ("llama", "chats", "data.pack=true"),
        ("llama", "chats", "data.pack=false"),
        extended("llama", "tokens", "data.max_length=8"),
        extended("mistral", "chats", "trainer.activation_checkpointing=true"),
        extended("cohere", "chats", "+model.lora.r=2"),
        extended("t5", "pairs", "task=seq2seq"),
        ("bert", "classes", "data.target=mood"),
        extended("llama", "classes", "data.target=mood"),
    ],
)
def test_a_step_on_text_never_waits(train, tmp_path, kind, rows, option):
    base = chats.save_base(tmp_path / "base", kind)
    if rows == "tokens":
        torch.randint(8, 20, [512]).numpy().astype("uint16").tofile(path := tmp_path / "t.bin")
        keys = chats.on_text(base, path, option, "data.dtype=uint16", data="tokens")
    else:
        keys = chats.on_text(base, chats.write_rows(tmp_path / "rows.jsonl", ROWS[rows]), option)
    run = train(*keys, CUDA, "trainer.log_every=50", "+callbacks.waits._target_=speakers.Waits")
    assert [key for key in speakers.Waits.latest if key[0] == "wait"] == []
    assert speakers.Waits.latest.total() > 100
    assert_has_weights(run.path, anyrank.load_model(train(*keys)), 1e-4)


@pytest.mark.parametrize("precision", ["auto", extended("fp32")])
def test_flash_attention_gets_half_precision_in_training_and_evaluation(
    train, tmp_path, monkeypatch, caplog, precision
):
    modes = set()

    def flash(module, query, key, value, mask, scaling=None, **_):
        is_cast = torch.is_autocast_enabled("cuda")
        assert query.is_cuda and mask is None and (is_cast or query.dtype == torch.bfloat16)
        modes.add(module.training)
        found = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
        return found.transpose(1, 2), None

    attentions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(attentions, "flash_attention_2", flash)
    monkeypatch.setattr(auto, "_MIN_WORK_FOR_HALF", 0)
    chats.tokenizer().save_pretrained(tmp_path / "base")
    path = chats.write_rows(tmp_path / "rows.jsonl", ROWS["chats"])
    keys = [key for key in chats.on_text(tmp_path / "base", path) if not key.startswith("model")]
    keys += ["model=custom", "model._target_=speakers.from_config", "+model.kind=llama", CUDA]
    keys += [f"data.tokenizer={tmp_path / 'base'}", "data.val_fraction=0.2", "optimizer.lr=0.01"]
    keys += ["data.allow_overlap=true"]
    run = train(*keys, "+model.attention=flash_attention_2", f"trainer.precision={precision}")
    assert run.record["choices"]["precision"] == precision.replace("auto", "bf16")
    assert "packed into one row" in caplog.text
    assert modes == {True, False} and attentions["flash_attention_2"] is flash
    assert run.metrics["val/loss"] == pytest.approx(train(*keys).metrics["val/loss"], rel=0.01)


def test_a_model_that_runs_only_on_a_gpu_is_tried_there(train):
    assert train(*config("Speaker", CUDA, kind="gpu_causal")).status == "finished"
    with pytest.raises(UserError, match="sees the later tokens"):
        train(*config("Speaker", CUDA, kind="gpu_unmasked"))
