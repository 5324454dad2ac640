import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from loopjax import LoopedTransformer, ModelConfig, UserError, generate
from loopjax.data.bpe import byte_level_spec
from loopjax.data.tokenizer import Tokenizer
from loopjax.evaluation import scoring
from loopjax.evaluation.benchmarks import Request
from loopjax.evaluation.scoring import Scorer
from loopjax.evaluation.windows import Window, document_windows, encode_requests, fitted, pack
from loopjax.model import chunks

pytestmark = pytest.mark.interpreted

REQUESTS = [
    *(Request("Q: sky?\nA:", choice) for choice in (" blue", " black", " b", " é")),
    Request("Q: sea?\nA:", " wet"),
    Request("Q: sky?", "\nA: blue"),
    Request("A:", "x"),
    Request("A context that is far too long for 32 tokens:", " so it is"),
    Request("", "No context"),
    Request("Q: sky?\nA:", " blue"),
]


def plain_score(full_logits, model, request, loops):
    context, targets = list(request.context.encode()) or [256], list(request.continuation.encode())
    logits = full_logits(model, (context + targets)[-33:-1], loops=loops)[-len(targets) :]
    return special.log_softmax(logits, axis=-1)[range(len(targets)), targets].sum()


def assert_plain_scores(full_logits, model, depths, reference=None):
    expected = [
        [plain_score(full_logits, reference or model, request, loops) for request in REQUESTS]
        for loops in depths
    ]
    scores = Scorer(model, depths).requests(REQUESTS, "test")
    np.testing.assert_allclose(scores.log_probability, expected, atol=1e-4)


def test_scores_equal_a_plain_pass_for_each_request_and_depth(random_model, full_logits, family):
    model = random_model(family)
    assert_plain_scores(full_logits, model, sorted({1, model.loops}))


def test_a_mesh_and_small_batches_and_chunks_change_nothing(random_model, full_logits, monkeypatch):
    monkeypatch.setattr(scoring, "TOKENS_PER_SHARD", 1)
    monkeypatch.setattr(chunks, "LOGITS_PER_CHUNK", 1000)
    assert_plain_scores(full_logits, random_model("ouro", (1, 2, 2)), [2, 3], random_model("ouro"))


def test_a_block_that_mixes_tokens_by_itself_is_scored_right(full_logits):
    class RunningSum(nnx.Module):
        def __init__(self, config, rngs):
            pass

        def __call__(self, x, context, cache):
            return jnp.cumsum(x, axis=1), cache

    config = ModelConfig(vocab_size=257, context=32, width=8, blocks=1, loops=1, block=RunningSum)
    model = LoopedTransformer(config, nnx.Rngs(0))
    model.tokenizer = Tokenizer.load("bytes")
    assert_plain_scores(full_logits, model, [1])


def test_only_the_greedy_continuation_is_called_greedy(random_model):
    model, prompt = random_model("ouro"), [9, 200, 31]
    [new] = generate(model, [prompt], 5, stop_tokens=())
    variants = new, [*new[:4], new[4] ^ 1], [new[0] ^ 1, *new[1:]]
    groups = [[Window(np.int32(prompt + tokens), 5)] for tokens in variants]
    assert Scorer(model, 3).sums(groups, "test").is_greedy.tolist() == [[True, False, False]]


@pytest.mark.parametrize("family", ["ouro", "loopformer"])
def test_depths_share_a_program_and_a_call(random_model, monkeypatch, family):
    model, score, calls = random_model(family), scoring.score_depths, []
    Scorer(model, [1, 3]).requests(REQUESTS, "test")
    compiled = score._cache_size()
    monkeypatch.setattr(scoring, "score_depths", lambda *given: calls.append(1) or score(*given))
    Scorer(model, [1, 2, 3]).requests(REQUESTS[:3], "test")
    assert (len(calls), score._cache_size()) == (1, compiled)


def test_a_tokenizer_larger_than_the_model_is_refused(random_model):
    with pytest.raises(UserError, match="vocabulary has ids 0 to 256"):
        Scorer(random_model("ouro"), 3).sums([[Window(np.int32([1, 257]), 1)]], "test")


def test_choices_share_their_context_and_questions_their_examples():
    requests = [Request(f"example {q}", f" {a}.") for a in "xy" for q in "ab"]
    [row] = pack(encode_requests(Tokenizer.load("bytes"), requests), 32, share=True)
    assert bytes(row.inputs.tolist()).rstrip(b"\0") == b"example a xyb xy"


@given(st.lists(st.lists(st.integers(1, 3), min_size=2, max_size=9), min_size=1), st.data())
def test_each_scored_slot_sees_its_own_window_and_nothing_else(sequences, data):
    windows = [Window(np.int32(s), data.draw(st.integers(1, len(s) - 1))) for s in sequences]
    found = []
    for row in pack(windows, 8, share=True):
        arrays = row.arrays()
        for index, slots in row.windows.items():
            found.append(index)
            tokens, scored = windows[index]
            for place, slot in zip(range(len(tokens) - scored, len(tokens)), slots, strict=True):
                column = arrays["columns"][slot]
                seen = [other for other in range(column + 1) if column < row.ends[other]]
                assert row.inputs[seen].tolist() == sequences[index][:place]
                assert row.positions[seen].tolist() == list(range(place))
                assert arrays["targets"][slot] == tokens[place]
                assert not row.is_chain or len(seen) == column + 1
    assert sorted(found) == list(range(len(windows)))


def texts(windows):
    """Each window as its context and its scored part, with ^ for end-of-text."""
    spelled = [("".join("^" if t == 256 else chr(t) for t in tokens), n) for tokens, n in windows]
    return [(text[:-scored], text[-scored:]) for text, scored in spelled]


def test_white_space_that_ends_a_context_is_scored_with_the_continuation():
    requests = [Request("a: \n", "b"), Request(" ", "b"), Request("", "b")]
    windows = encode_requests(Tokenizer.load("bytes"), requests)
    assert texts(windows) == [("a:", " \nb"), ("^", " b"), ("^", "b")]


def test_a_continuation_is_split_from_the_joined_text_unless_nothing_is_left():
    spec = byte_level_spec()
    spec["model"] |= {"vocab": spec["model"]["vocab"] | {"ab": 257}, "merges": [["a", "b"]]}
    windows = encode_requests(Tokenizer(spec), [Request("a", "bc"), Request("a", "b")])
    assert texts(windows) == [("a", "c"), ("a", "b")]


def test_long_texts_are_cut_so_that_each_token_is_scored_once():
    tokenizer = Tokenizer.load("bytes")
    [long, short] = document_windows(tokenizer, ["0123456789", "ab"], 4)
    assert texts(long + short) == [("^", "0123"), ("3", "4567"), ("567", "89"), ("^", "ab")]
    [fits, overlong] = encode_requests(tokenizer, [Request("wxyz", "012"), Request("yz", "01234")])
    assert texts(fitted(fits, 4)) == [("yz", "012")]
    assert texts(fitted(overlong, 4)) == [("yz", "01"), ("z01", "23"), ("0123", "4")]
