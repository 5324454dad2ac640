"""Against transformers, where PyTorch is installed. Some tests download a model.

With LOOPJAX_TEST_LAYERS set, all but the first test keep only that many of its layers, as in CI.
"""

import functools
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import transformers
from huggingface_hub import hf_hub_download
from jax.nn import log_softmax

import loopjax
from loopjax.data.config import DataConfig
from loopjax.data.tokenizer import Tokenizer
from loopjax.generation.prompting import prompt_ids
from loopjax.tasks.answers import AnswerData
from loopjax.training.objectives.last_loop import last_loop_terms

torch = pytest.importorskip("torch")

PROMPTS = [
    "The first computers were built to",
    "def fibonacci(n):\n    if n < 2:",
    "In 1969, Zoë paid €12.50 for a naïve map of the Moon, and",
]
LONG_TEXT = "\n\n".join(PROMPTS * 5)
NEW_TOKENS = 24

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = f"{SMOLLM}-Instruct"


def their_model(source):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    return model.eval(), report


def depth_of(source):
    return transformers.AutoConfig.from_pretrained(source).num_hidden_layers


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """From a model's name on the hub to the source that the tests load."""

    @functools.cache
    def source(name):
        if not (layers := os.environ.get("LOOPJAX_TEST_LAYERS")):
            return name
        folder = tmp_path_factory.mktemp("released")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, num_hidden_layers=int(layers)
        )
        model.save_pretrained(folder)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(name, file), folder / file)
        return str(folder)

    return source


def test_logits_match_at_every_position_of_a_long_text(record_property):
    """Not GPT-2's, for which transformers in float32 is itself 3e-3 from itself in float64."""
    ours = loopjax.load(SMOLLM)
    ids = np.array([ours.tokenizer.encode(LONG_TEXT)])
    error = abs(ours(ids).logits - their_logits(their_model(SMOLLM)[0], ids)).max()
    record_property("error", error)
    assert error < 1e-3


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_captured_attention_maps_are_theirs(name, released, record_property):
    ours = loopjax.load(released(name))
    ids = np.array([ours.tokenizer.encode(LONG_TEXT)[:128]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        released(name), dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = torch.stack(theirs.eval()(torch.tensor(ids), output_attentions=True).attentions)
    [maps] = ours(ids, capture="attention_map").captured["attention_map"]
    assert maps.shape == expected.shape
    record_property("error", error := float(abs(maps - expected.numpy()).max()))
    assert error < 1e-4


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_a_released_model_gives_their_logits_and_text(name, released, tmp_path, record_property):
    source = released(name)
    ours, (theirs, _) = loopjax.load(source), their_model(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert ours.tokenizer.end_of_text == tokenizer.eos_token_id

    ids = np.array([tokenizer(LONG_TEXT).input_ids])
    assert ours.tokenizer.encode(LONG_TEXT) == ids[0].tolist()
    expected = their_logits(theirs, ids)
    error = float(abs(log_softmax(ours(ids).logits) - log_softmax(expected)).max())
    record_property("log_probability_error", error)
    assert error < 1e-3

    for prompt, written in zip(PROMPTS, loopjax.generate(ours, PROMPTS, NEW_TOKENS), strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        own = inputs.input_ids.numpy()
        error = float(abs(ours(own).logits - their_logits(theirs, own)).max())
        record_property("prompt_error", f"{error} over {own.size} tokens")
        assert error < 1e-3
        [whole] = theirs.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        assert prompt + written == tokenizer.decode(whole, skip_special_tokens=True)

    loopjax.export(ours, tmp_path)
    del ours, theirs
    np.testing.assert_allclose(their_logits(their_model(tmp_path)[0], ids), expected, atol=1e-5)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported(LONG_TEXT).input_ids == ids[0].tolist()


CHATS = [
    [("user", "What is the capital of France?")],
    [("system", "Answer like a pirate."), ("user", "Who wrote Hamlet?")],
    [("user", "List fruits."), ("assistant", "Here:\n\n1. Apple\n2. Pear"), ("user", "One more?")],
    [("user", "Translate 猫 and Zoë 🙂 into English.<|endoftext|>")],
]


def test_chats_before_and_after_a_fine_tune(released, tmp_path, record_property):
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]

    def replies(source):
        ours, (theirs, _) = loopjax.load(source), their_model(source)
        tokenizer, expected = transformers.AutoTokenizer.from_pretrained(source), []
        for chat in chats:
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            assert prompt_ids(ours, chat) == ids
            [whole] = theirs.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)
            expected.append((ids, whole[len(ids) :].tolist()))
        prompts, new = map(list, zip(*expected, strict=True))
        assert loopjax.generate(ours, prompts, 32) == new
        texts = tokenizer.batch_decode(new, skip_special_tokens=True)
        assert loopjax.generate(ours, chats, 32) == texts
        record_property("replies", texts)
        return prompts, texts

    source = released(INSTRUCT)
    prompts, before = replies(source)
    layers = depth_of(source)
    (tmp_path / "text.txt").write_text("Arr, the cat sat on the mat. " * 200)
    overrides = {
        "init.source": source,
        "data.train": str(tmp_path / "text.txt"),
        "data.valid_tokens": 16,
        "optimizer.learning_rate": 1e-3,
        "optimizer.warmup_steps": 0,
        "optimizer.only": tuple(f"groups.0.blocks.{n}.*" for n in range(2 * layers // 3, layers)),
        "train.batch_size": 1,
        "train.length": 16,
        "train.steps": 2,
        **{f"mesh.{axis}": 1 for axis in ("data", "fsdp", "tensor")},
    }
    loopjax.train("finetune", tmp_path / "run", overrides)
    loopjax.export(tmp_path / "run", tmp_path / "out")
    same_prompts, after = replies(tmp_path / "out")
    assert same_prompts == prompts and after != before


@pytest.mark.parametrize("name", ["llama2", "llama3", "qwen2", "qwen3"])
def test_they_read_our_export_as_they_read_its_source(name, tokens, tmp_path):
    source = Path(__file__).parent / "folders" / name
    loopjax.export(source, tmp_path)
    expected = json.loads((source / "expected.json").read_text())
    (exported, report), (original, _) = their_model(tmp_path), their_model(source)
    assert not any(report.values())
    np.testing.assert_array_equal(their_logits(exported, tokens), their_logits(original, tokens))
    assert exported.generation_config.eos_token_id == expected["end_tokens"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.special_tokens_map == expected["text"]["names"]
    assert tokenizer(expected["text"]["texts"]).input_ids == expected["text"]["ids"]
    for chat in expected["chats"]:
        inputs = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True)
        assert inputs["input_ids"] == chat["ids"]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gpt2", {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 32, "n_inner": 40}),
        (
            "llama",
            {
                "hidden_size": 32,
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
                "head_dim": 12,
                "intermediate_size": 40,
                "num_hidden_layers": 2,
                "rope_theta": 500.0,
                "rms_norm_eps": 1e-3,
            },
        ),
    ],
)
def test_they_load_what_we_fine_tuned_from_their_files(kind, fields, tokens, tmp_path):
    torch.manual_seed(0)
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=257, initializer_range=0.2, **ends, **fields
    )
    original, source = transformers.AutoModelForCausalLM.from_config(config).eval(), tmp_path / "in"
    original.save_pretrained(source, max_shard_size="30KB")
    Tokenizer.load("bytes").save(source)
    before = their_logits(original, tokens)
    np.testing.assert_allclose(loopjax.load(source)(tokens).logits, before, atol=1e-4)

    (tmp_path / "text.txt").write_text("the cat sat on the mat. " * 200)
    overrides = {
        "init.source": str(source),
        "data.train": str(tmp_path / "text.txt"),
        "optimizer.learning_rate": 0.1,
        "train.length": 16,
        "train.steps": 3,
    }
    trained = loopjax.train("finetune", tmp_path / "run", overrides)
    loopjax.export(tmp_path / "run", tmp_path / "out")
    exported, report = their_model(tmp_path / "out")
    assert not any(report.values())
    after = their_logits(exported, tokens)
    np.testing.assert_allclose(after, trained(tokens).logits, atol=1e-4)
    assert abs(after - before).max() > 0.01


def test_they_read_our_export_of_hrm_text(release, tokens, tmp_path):
    model = release("hrm_text")
    del model.config["num_layers_per_stack"]
    model.config["num_hidden_layers"] = 4  # both stacks, as the authors' script writes it
    loopjax.export(ours := loopjax.load(model.write(tmp_path / "in")), tmp_path / "out")
    theirs, report = their_model(tmp_path / "out")
    assert not any(report.values())
    np.testing.assert_allclose(their_logits(theirs, tokens), ours(tokens).logits, atol=1e-4)


def test_smollm_folded_at_full_rank_is_the_original(released, tmp_path, record_property):
    source = released(SMOLLM)
    loopjax.convert(source, tmp_path, fold=2, rank=576)
    ours = loopjax.load(tmp_path)
    ids = np.array([ours.tokenizer.encode(LONG_TEXT)])
    theirs = their_logits(their_model(source)[0], ids)
    record_property(
        "error", error := abs(log_softmax(ours(ids).logits) - log_softmax(theirs)).max()
    )
    assert ours.config.blocks == depth_of(source) // 2 and error < 1e-3


def test_transformers_gives_our_logits_from_an_unrolled_export(released, tmp_path, record_property):
    layers = depth_of(source := released(SMOLLM))
    stack = max(1, layers // 10)
    first = min(layers // 2, layers - 2 * stack)
    span = (first, first + 2 * stack - 1)
    loopjax.convert(source, tmp_path / "looped", loop_layers=span, fold=2, rank=8)
    ours = loopjax.load(tmp_path / "looped")
    loopjax.export(ours, tmp_path / "plain", unroll=True, loops=3)
    theirs, report = their_model(tmp_path / "plain")
    ids = np.array([ours.tokenizer.encode(LONG_TEXT)])
    record_property(
        "error", error := abs(ours(ids, loops=3).logits - their_logits(theirs, ids)).max()
    )
    assert theirs.config.num_hidden_layers == layers + stack
    assert not any(report.values()) and error < 1e-3


def test_the_loss_on_packed_chats_is_theirs_with_masked_labels(released, tmp_path, record_property):
    turns = zip(["user", "assistant"] * 3, [*PROMPTS, *PROMPTS[::-1]], strict=True)
    whole = [{"role": role, "content": text} for role, text in turns]
    chats = [whole, whole[2:4], [{"role": "system", "content": "Be brief."}, *whole[:4]]]
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    (train := tmp_path / "train.jsonl").write_text('{"prompt": "Other", "answer": "text"}')
    ours, config = loopjax.load(released(INSTRUCT)), DataConfig(train=str(train), valid=str(path))
    data = AnswerData(config, length=384, batch_size=1, seed=0, tokenizer=ours.tokenizer)
    [batch] = data.validation_batches(1)
    total, count = jax.jit(last_loop_terms)(ours, batch, loopjax.Plan.fixed(1))["loss"]

    theirs, sums = their_model(released(INSTRUCT))[0], np.zeros(2)
    template = transformers.AutoTokenizer.from_pretrained(INSTRUCT).apply_chat_template
    for chat in chats:
        ids = torch.tensor([template(chat, return_dict=False)])
        labels = torch.full_like(ids, -100)
        for n in (n for n, message in enumerate(chat) if message["role"] == "assistant"):
            first = len(template(chat[:n], add_generation_prompt=True, return_dict=False))
            last = len(template(chat[: n + 1], return_dict=False)) - 1  # but the line feed
            labels[0, first:last] = ids[0, first:last]
        with torch.no_grad():
            sums += int((labels >= 0).sum()) * np.array([theirs(ids, labels=labels).loss, 1])
    record_property("error", error := abs(total / count - sums[0] / sums[1]))
    assert count == sums[1] and batch["segments"].max() == 3 and error < 1e-4
