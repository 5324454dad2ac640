"""tests/pretrained/test_transformers_generation.py compares every field with `transformers`."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import loopjax
from loopjax import UserError, cli, generate
from loopjax.data.generation_config import GenerationConfig
from loopjax.generation.rules import History, rules_of
from loopjax.generation.sampling import Sampler, Sampling
from loopjax.runs.migrations import run_generation_config

pytestmark = pytest.mark.interpreted

PROMPTS = [[5], [9, 200, 31, 7, 7, 64, 120, 3, 88], [17, 4, 250], [1, 2, 3, 4, 5, 6]]
LLAMA2 = Path(__file__).parents[1] / "pretrained" / "folders" / "llama2"
NO = -np.inf


def having(model, **fields):
    model = jax.tree.map(lambda x: x, model)
    model.generation_config = GenerationConfig.of(fields)
    return model


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"repetition_penalty": 2.0}, [2, -4, 2, 4, 4]),
        ({"encoder_repetition_penalty": 2.0}, [8, -1, 4, 4, 4]),
        ({"no_repeat_ngram_size": 2}, [4, NO, NO, 4, 4]),
        ({"encoder_no_repeat_ngram_size": 2}, [4, NO, 4, 4, 4]),
        ({"no_repeat_ngram_size": 9}, [4, -2, 4, 4, 4]),
        ({"bad_words_ids": [[4], [3], [2, 0, 1], [1, 2]]}, [4, NO, 4, NO, 4]),
        ({"sequence_bias": [[[0, 2], 2.0], [[2], 2.0]], "repetition_penalty": 2}, [2, -4, 4, 4, 4]),
        ({"min_length": 6}, [4, -2, 4, 4, NO]),
        ({"min_length": 6, "min_new_tokens": 3}, [4, -2, 4, 4, 4]),
        ({"forced_eos_token_id": 4, "forced_bos_token_id": 3}, [NO, NO, NO, NO, 0]),
        ({"exponential_decay_length_penalty": [1, 1.5]}, [4, -2, 4, 4, 9]),
        ({"suppress_tokens": [0, 99], "begin_suppress_tokens": [3]}, [NO, -2, 4, 4, 4]),
    ],
)
def test_what_each_field_does_to_the_logits(fields, expected):
    """After the prompt 0 1 and the output 0 2 0, with room for one more. The end token is 4."""
    history = History(np.array([0, 1, 0, 2, 0, 3, 3]), 5, 2, 6)
    is_stop, logits = np.arange(5) == 4, np.array([4.0, -2, 4, 4, 4])
    found = jax.jit(lambda rules, *x: rules(*x))(rules_of(fields, 5), logits, history, is_stop)
    assert found.tolist() == expected


def test_the_rules_hold_however_tokens_are_decoded(random_model, full_logits):
    plain = random_model("ouro")
    model = having(plain, repetition_penalty=3.0, min_new_tokens=11, forced_eos_token_id=256)
    expected = []
    for prompt in PROMPTS:
        tokens = list(prompt)
        for _ in range(11):
            logits = full_logits(plain, tokens)[-1, :256].copy()
            logits[tokens] *= np.where(logits[tokens] < 0, 3, 1 / 3)
            tokens.append(int(logits.argmax()))
        expected.append([*tokens[len(prompt) :], 256])
    for options in ({"batch_size": 2}, {"speculate": 2}, {"readout": "entropy", "threshold": -1.0}):
        assert generate(model, PROMPTS, 12, **options) == expected
    without = generate(plain, PROMPTS, 12)
    assert generate(model, PROMPTS, 12, generation_config=False) == without != expected


def test_sampling_settings_fill_in_only_a_sampled_call(random_model):
    plain = random_model("ouro")
    model = having(plain, do_sample=True, temperature=0.5, top_k=3, top_p=0.9)
    assert generate(model, PROMPTS, 12) == generate(plain, PROMPTS, 12)
    as_its_own = generate(plain, PROMPTS, 12, temperature=0.5, top_k=3, top_p=0.9)
    assert generate(model, PROMPTS, 12, top_k=3) == as_its_own
    assert generate(model, PROMPTS, 12, generation_config={"do_sample": True}) == as_its_own
    hotter = generate(plain, PROMPTS, 12, temperature=2.0, top_k=3, top_p=0.9)
    assert generate(model, PROMPTS, 12, temperature=2.0) == hotter != as_its_own


def test_min_p_keeps_the_tokens_near_the_best():
    row = Sampling.filled_in({"min_p": 0.6}, temperature=None, top_k=None, top_p=None)
    logits, keys = np.log([0.1, 0.4, 0.2, 0.3]), jax.random.split(jax.random.key(0), 99)
    tokens, _ = jax.vmap(Sampler(draws=True), (None, None, 0))(logits, row, keys)
    assert set(tokens.tolist()) == {1, 3}


def test_lengths_and_stop_strings(random_model):
    plain = random_model("ouro")
    whole = generate(plain, PROMPTS, 12)
    found = generate(having(plain, max_length=12), PROMPTS)
    assert found == [new[: 12 - len(prompt)] for prompt, new in zip(PROMPTS, whole, strict=True)]
    assert generate(having(plain, max_new_tokens=2), PROMPTS) == [new[:2] for new in whole]
    assert generate(having(plain, max_new_tokens=2), PROMPTS, 12) == whole
    letter = next(token for token in whole[1][1:] if token < 128)
    found = generate(having(plain, stop_strings=chr(letter)), PROMPTS, 12)
    assert found[1] == whole[1][: whole[1].index(letter) + 1]


@pytest.mark.parametrize(
    ("fields", "call", "message"),
    [
        ({"num_beams": 4}, {}, "num_beams=4, which loopjax does not .*{'num_beams': None}"),
        ({"typical_p": 0.5}, {"temperature": 1.0}, "typical_p=0.5"),
        ({"repetition_penalty": "high"}, {}, "must be above 0"),
        ({"bad_words_ids": [[999]]}, {}, "ids end at 256"),
        ({}, {"generation_config": {"repetition_penalti": 2}}, "Did you mean"),
        ({}, {"generation_config": {"top_k": 2}}, "no effect on greedy"),
        ({}, {"generation_config": {"max_length": 9}}, "max_length has no effect"),
    ],
)
def test_what_cannot_apply_is_refused(random_model, fields, call, message):
    with pytest.raises(UserError, match=message):
        generate(having(random_model("ouro"), **fields), PROMPTS, 12, **call)


def test_settings_need_no_tokenizer_and_are_exported(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    shutil.copytree(LLAMA2, source, ignore=shutil.ignore_patterns("*token*"))
    [whole] = generate(loopjax.load(source), [[5, 6]], 8, stop_tokens=())
    # Older folders keep these in config.json.
    config = json.loads((source / "config.json").read_text())
    config |= {"eos_token_id": whole[2], "num_beams": 2, "max_length": 20}
    (source / "config.json").write_text(json.dumps(config))
    loopjax.export(source, out)
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == whole[2]
    assert json.loads((out / "generation_config.json").read_text())["num_beams"] == 2
    for way_round in (False, {"num_beams": None}):
        [new] = generate(loopjax.load(out), [[5, 6]], 8, generation_config=way_round)
        assert new == whole[: whole.index(whole[2]) + 1]


def test_an_earlier_run_keeps_the_settings_of_its_source_alone(tmp_path):
    kept = {"loopjax": {"generation": {"eos_token_id": 2, "repetition_penalty": 1.1}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(kept))
    tuned, from_scratch = ({"config": {"init": {"source": name}}} for name in ("base", ""))
    assert run_generation_config(tmp_path, tuned).fields == {"repetition_penalty": 1.1}
    assert run_generation_config(tmp_path, from_scratch) is None


def test_the_command_has_the_ways_round(tmp_path, capsys):
    folder = shutil.copytree(LLAMA2, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"num_beams": 2, "max_new_tokens": 3}')
    command = ["generate", str(folder), "--prompt", "the"]
    with pytest.raises(SystemExit):
        cli.main(command)
    assert "--no-generation-config" in capsys.readouterr().err
    cli.main([*command, "--generation-config", '{"num_beams": 1}'])
    short = capsys.readouterr().out
    cli.main([*command, "--no-generation-config", "--max-new-tokens", "3"])
    assert capsys.readouterr().out == short


def test_the_usual_length_fits_the_context_and_a_chat_may_be_an_array():
    model = loopjax.load(LLAMA2)
    engine = loopjax.Engine(model, generation_config=False)
    assert engine.submit([5] * (model.config.context - 3)).max_new_tokens == 3
    chat = [{"role": "user", "content": "a"}]
    assert engine.submit(chat, 1).prompt == engine.submit(np.array(chat), 1).prompt
    with pytest.raises(UserError, match="stop_tokens"):
        generate(model, [[5]], generation_config={"eos_token_id": 5})
