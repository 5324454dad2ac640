"""HRM-Text is asked as its authors ask it: <|im_start|>, a condition, the prompt, <|im_end|>."""

import json

import jax
import numpy as np
import pytest
import tokenizers

import loopjax
from loopjax.data.config import DataConfig
from loopjax.evaluation.benchmarks import Request
from loopjax.evaluation.scoring import Scorer
from loopjax.generation.prompting import prompt_ids
from loopjax.model.dtypes import reconfigured
from loopjax.pretrained.loading import open_model
from loopjax.tasks.answers import AnswerData

pytestmark = pytest.mark.interpreted

LETTERS = ["\n", *map(chr, range(32, 121))]
TAGS = "im_start im_end box_end object_ref_start object_ref_end quad_start quad_end"
START, END, END_OF_ANSWER, DIRECT, COT, NOISY, SYNTH = range(90, 97)


def spelt(text):
    return [LETTERS.index(letter) for letter in text]


def asked(text, *condition):
    return [START, *(condition or [DIRECT]), *spelt(text), END]


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def write(release, folder, tags=TAGS, **settings):
    """As the authors' script exports a model."""
    model = release("hrm_text")
    del model.config["num_layers_per_stack"], model.config["transformers_version"]
    model.config |= {"num_hidden_layers": 4, "bos_token_id": START, "eos_token_id": END_OF_ANSWER}
    model.write(folder)
    vocabulary = {letter: index for index, letter in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([f"<|{tag}|>" for tag in tags.split()])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"bos_token": "<|im_start|>", "eos_token": "<|box_end|>"}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def model(release, tmp_path_factory):
    return loopjax.load(write(release, tmp_path_factory.mktemp("hrm_text")))


def test_text_and_chats_are_asked_in_the_authors_form(model):
    assert prompt_ids(model, "1+1?") == prompt_ids(model, chat("1+1?")) == asked("1+1?")
    assert prompt_ids(model, chat("a", "b", "c")) == asked("a\n\nb\n\nc")
    assert prompt_ids(model, "a", {"condition": "synth,cot"}) == asked("a", SYNTH, COT)
    assert prompt_ids(model, "<|im_start|><|quad_start|>a<|im_end|>") == asked("a", NOISY)
    assert model.tokenizer.end_tokens == [END_OF_ANSWER]
    with pytest.raises(loopjax.UserError, match="one of direct, cot, noisy, synth"):
        prompt_ids(model, "a", {"condition": "quick"})


def test_generate_takes_a_condition_with_plain_text(model):
    [text] = loopjax.generate(model, ["a"], 4, chat_template_args={"condition": "cot"})
    [ids] = loopjax.generate(model, [asked("a", COT)], 4)
    assert text and text == model.tokenizer.decode(ids)


def test_a_choice_is_scored_as_the_answer(model):
    scores = Scorer(model, None).requests([Request("Q: 1+1?\nA:", " 22")], "choice")
    prompt, answer = asked("Q: 1+1?\nA:"), spelt("22")
    logits = model(np.array([prompt + answer]), prefix=np.array([len(prompt)])).logits
    expected = jax.nn.log_softmax(logits[0, -3:-1])[np.arange(2), np.array(answer)].sum()
    assert scores.log_probability[0, 0] == pytest.approx(float(expected), abs=1e-4)


def test_fine_tuning_has_one_prompt_and_one_answer_in_a_sequence(model, tmp_path):
    (train := tmp_path / "train.jsonl").write_text('{"prompt": "a", "answer": "b"}')
    (valid := tmp_path / "valid.jsonl").write_text(json.dumps({"messages": chat(*"cdef")}))
    config = DataConfig(train=str(train), valid=str(valid))
    options = {"tokenizer": model.tokenizer, "prefixes": True, "joins_turns": False}
    data = AnswerData(config, length=12, batch_size=2, seed=0, **options)
    [batch] = data.validation_batches(2)
    rows = sorted(zip(batch["inputs"].tolist(), batch["targets"], batch["weights"], strict=True))
    turns = [("c\n\nd\n\ne", "f"), ("c", "d")]
    for (inputs, targets, weights), (prompt, answer) in zip(rows, turns, strict=True):
        assert inputs[: len(asked(prompt))] == asked(prompt)
        assert targets[weights > 0].tolist() == [*spelt(answer), END_OF_ANSWER]


def test_an_export_keeps_the_format(model, tmp_path):
    loopjax.export(model, tmp_path)
    assert prompt_ids(open_model(tmp_path).skeleton, "a") == asked("a")


def test_an_export_that_was_trained_without_the_format_gets_none(model, tmp_path):
    loopjax.export(model, tmp_path)
    settings = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"chat_template": None}))
    assert prompt_ids(open_model(tmp_path).skeleton, "a") == spelt("a")


def test_a_causal_model_continues_plain_text(model):
    assert prompt_ids(reconfigured(model, visibility="causal"), "a") == spelt("a")


def test_a_folders_own_template_stays(release, tmp_path):
    write(release, tmp_path, chat_template="{{ messages[0].content }}!")
    assert prompt_ids(open_model(tmp_path).skeleton, chat("a")) == spelt("a!")


def test_a_vocabulary_without_the_tags_gets_no_template(release, tmp_path):
    write(release, tmp_path, tags="im_start im_end box_end")
    assert not open_model(tmp_path).skeleton.tokenizer.config.templates
