"""An output's text: stop strings, cut characters, and what reaches a terminal."""

import re
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import loopjax
from loopjax import UserError, cli, generate
from loopjax.data.tokenizer import Tokenizer
from loopjax.generation.transcript import Transcript

pytestmark = pytest.mark.interpreted

FOLDERS = Path(__file__).parents[1] / "pretrained" / "folders"
WRITTEN = "ab\x1b[2J\r\x9b\tz\n"


@cache
def tokenizer(name):
    return Tokenizer.load(FOLDERS / name)


def followed(name, prompt, text, stops=()):
    """The transcript of `text` after `prompt`, and what was settled after each token."""
    before, whole = tokenizer(name).encode_prompts([prompt, prompt + text])
    transcript, new = Transcript(tokenizer(name), before.tolist(), stops), whole[len(before) :]
    seen = []
    for token in new.tolist():
        transcript.follow([token])
        seen.append(transcript.settled)
    return transcript, seen


@pytest.mark.parametrize("name", ["llama2", "llama3"])
@given(text=st.text("ab é猫🙂\n", min_size=1), stop=st.text("ab é猫", min_size=1, max_size=2))
def test_streamed_text_is_never_taken_back(name, text, stop):
    transcript, seen = followed(name, "猫", text, [stop])
    assert transcript.text == text.partition(stop)[0] == "".join(transcript.pieces)
    assert transcript.stopped == (stop in text)
    assert all(transcript.text.startswith(part) for part in seen)


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_a_cut_spoils_one_character_alone(name):
    ids = tokenizer(name).encode("猫é🙂")
    assert Transcript(tokenizer(name), ids[:-6], ()).decode(ids[-6:-1]) == "é\ufffd"
    assert Transcript(tokenizer(name), ids[:-2], ()).decode(ids[-2:]) == "🙂"


@pytest.mark.parametrize(
    ("stops", "text"),
    [
        (["<|turn|>"], "ab"),
        (["b<|turn|>c"], "a"),
        (["<|done|>e"], "abcd"),
        (["bc"], "a"),
        (["e", "d"], "abc"),
        (["xa"], "abcde"),
    ],
)
def test_a_stop_string_may_hold_or_span_a_special_token(stops, text):
    assert followed("llama3", "x", "ab<|turn|>cd<|done|>e", stops)[0].text == text


@pytest.mark.parametrize("name", ["llama2", "llama3"])
@pytest.mark.parametrize("unit", ["\n", " ", "a", "猫", "cut", "special"])
def test_a_token_costs_the_same_however_long_the_output(name, unit, monkeypatch):
    own, decode, sizes = tokenizer(name), Tokenizer.decode, []
    odd = {"cut": own.encode("猫")[-1:], "special": [own.end_of_text]}
    ids = odd.get(unit) or own.encode("猫" + unit)[len(own.encode("猫")) :]
    monkeypatch.setattr(Tokenizer, "decode", lambda *x: sizes.append(len(x[1])) or decode(*x))
    transcript = Transcript(own, own.encode("a"), ["never"])
    transcript.follow(ids * 200)
    assert max(sizes) <= 20 and len(sizes) < 3 * len(ids) * 200
    assert transcript.text == transcript.decode(ids * 200)


def test_only_a_stop_string_of_the_model_may_begin_in_the_prompt():
    own = tokenizer("llama3")
    for stops, text in [((["ab"], []), "bc"), (([], ["ab"]), ""), (([], ["xa"]), "bc")]:
        transcript = Transcript(own, own.encode("xa"), *stops)
        transcript.follow(own.encode("b") + own.encode("c"))
        assert transcript.text == text


@pytest.mark.parametrize("end", ["</think>", "<|turn|>", 265])
@given(parts=st.lists(st.sampled_from(["a", " ", "\n", "é", None]), max_size=8))
def test_the_text_after_thinking_is_the_one_that_the_harness_takes(end, parts):
    postprocess = pytest.importorskip("lm_eval.models.utils").postprocess_generated_text
    own = tokenizer("llama3")
    mark = own.special_tokens.get(end, end)
    transcript = Transcript(own, [], ["a\n"], think_end=end)
    for part in parts:
        transcript.follow(own.encode_prompts([part or mark], start=False)[0].tolist())
    written = own.decode_verbatim(transcript._tokens, special=True)
    assert transcript.text.lstrip() == postprocess(written, ["a\n"], mark)
    assert mark in written or not transcript.stopped


@pytest.fixture(scope="module")
def model():
    """After `>` it writes WRITTEN, and ends."""
    sizes = {"width": 16, "heads": 2, "blocks": 1, "loops": 2, "context": 32, "tie_head": False}
    config = loopjax.ModelConfig(257, **sizes)
    shapes = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
    model = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, np.float32)), shapes)
    ids, states = [*f">{WRITTEN}".encode(), 256], np.zeros((2, 257, 16), np.float32)
    states[0, ids[:-1]] = states[1, ids[1:]] = np.eye(16)[: len(ids) - 1]
    model.embedding[...], model.head.kernel[...] = map(jax.device_put, (states[0], states[1].T))
    model.final_norm.gain[...] += 1
    model.tokenizer = Tokenizer.load("bytes")
    return model


@pytest.mark.parametrize("speculate", [None, 1])
def test_a_stop_string_ends_text_before_it_and_ids_after_it(model, speculate):
    seen, options = [], {"stop": ["[2J", "b!"], "speculate": speculate, "return_depths": True}
    text, ids = generate(model, [">", [62]], 20, on_output=lambda *a: seen.append(a), **options)
    assert (text.output, ids.output) == ("ab\x1b", list(b"ab\x1b[2J"))
    assert len(text.depths) == len(text.pieces) == 6
    assert [so_far for index, so_far in seen if index == 0][-1] == text.output
    assert generate(model, [">", "a"], 20, stop="a", speculate=speculate) == ["", WRITTEN[1:]]


@pytest.mark.parametrize("end", ["[2", ord("2"), "50"])
def test_thinking_is_set_aside_and_holds_no_stop(model, end):
    seen, options = [], {"stop": ["b", "z"], "think_end_token": end}
    text, ids = generate(model, [">", [62]], 20, on_output=lambda *a: seen.append(a), **options)
    assert (text, ids) == ("J\r\x9b\t", list("J\r\x9b\tz".encode()))
    assert all(text.startswith(so_far) for index, so_far in seen if index == 0)
    assert generate(model, [">"], 20, stop="b", think_end_token="</think>") == ["a"]


@pytest.mark.parametrize("stop", ["", ["a", ""], [13], 13])
def test_what_is_no_stop_string_is_refused(model, stop):
    with pytest.raises(UserError, match="stop must be"):
        generate(model, ["a"], 1, stop=stop)


def test_the_command_shows_control_characters_as_text(model, tmp_path, capsys):
    loopjax.export(model, tmp_path)
    command = ["generate", str(tmp_path), "--prompt", "\a>"]
    cli.main(command)
    assert capsys.readouterr().out == "\\x07>ab\\x1b[2J\\r\\x9b\tz\n\n"
    cli.main([*command, "--stop", "J", "--stop", "z"])
    assert capsys.readouterr().out == "\\x07>ab\\x1b[2\n"
    cli.main([*command, "--show-depth"])
    plain = re.sub(r"\x1b\[(0|30;48;5;\d+)m", "", capsys.readouterr().out)
    assert plain.startswith("\\x07>ab\\x1b[2J\\r\\x9b\tz\n\nExit depth")


@pytest.mark.parametrize("speculate", [None, 1])
def test_logits_that_are_not_finite_are_an_error(model, speculate, tmp_path):
    broken, seen = jax.tree.map(lambda x: x, model), []
    broken.embedding[...] = model.embedding[...].at[ord("b")].set(np.nan)
    with pytest.raises(UserError, match="logits are not finite"):
        generate(broken, [">", "z"], 20, speculate=speculate, on_output=lambda *a: seen.append(a))
    assert all("\0" not in text for _, text in seen)
    with pytest.raises(UserError, match="tensor embedding of the model holds NaN"):
        loopjax.export(broken, tmp_path)
