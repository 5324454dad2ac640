"""The choice of a draft's length, on a made-up machine whose times and acceptance are given."""

import numpy as np
import pytest

from loopjax.generation.draft_lengths import DraftLengths, Tally

PLAIN, HOST, COMPILING = 1e-3, 5e-4, 3.0


def decode(lengths, tokens, chance, guess_cost, compiled, noise=0.0):
    """The seconds for each token, without compiling. A guess costs a share of a plain round."""
    rng, written, total = np.random.default_rng(0), 0, 0.0
    while written < tokens:
        length, rounds = lengths.choose(None)
        rounds = min(rounds, 100)
        kept = np.minimum(rng.geometric(1 - chance, rounds) - 1, length)
        seconds = HOST + rounds * PLAIN * (1 + guess_cost * length)
        written, total = written + rounds + kept.sum(), total + seconds
        seen = seconds * (1 + noise * rng.random()) + COMPILING * (length not in compiled)
        lengths.note(length, seen, Tally(rounds, kept.sum(), (kept < length).sum()))
        compiled.add(length)
    return total / written


def least_seconds(chance, guess_cost, longest):
    each = [
        (1 + guess_cost * length) / sum(chance**kept for kept in range(length + 1))
        for length in range(longest + 1)
    ]
    return PLAIN * min(each)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize(("chance", "guess_cost"), [(0.95, 1.0), (0.1, 0.3), (0.5, 3.0)])
def test_drafts_that_do_not_pay_cost_little_and_compile_two_programs(chance, guess_cost, noise):
    compiled = set()
    assert decode(DraftLengths(11), 4000, chance, guess_cost, compiled, noise) < 1.05 * PLAIN
    assert compiled == {0, 11}


@pytest.mark.parametrize(
    ("lookahead", "chance", "guess_cost"), [(None, 0.97, 0.05), (None, 0.6, 0.15), (24, 0.7, 0.2)]
)
def test_it_comes_near_the_best_length_within_its_limit(lookahead, chance, guess_cost):
    lengths, compiled, longest = DraftLengths(lookahead), set(), lookahead or 16
    decode(lengths, 60_000, chance, guess_cost, compiled)
    best = least_seconds(chance, guess_cost, longest)
    assert decode(lengths, 20_000, chance, guess_cost, compiled) < 1.1 * best < 0.8 * PLAIN
    assert max(compiled) <= longest and len(compiled) <= 4


def test_calls_that_a_request_cuts_short_do_not_settle_the_choice():
    """The host's part in so short a call would make plain decoding look the slower."""
    lengths, plain_calls = DraftLengths(4), 0
    for _ in range(12):
        length, rounds = lengths.choose(None)
        plain_calls += not length
        rounds = 1 if not length and plain_calls <= 4 else rounds
        lengths.note(
            length, HOST + rounds * PLAIN * (1 + 1.2 * length), Tally(rounds, rounds * length)
        )
        assert not (length and 0 < plain_calls < 5)
    assert plain_calls > 5


def test_a_draft_that_won_by_a_slow_moment_is_soon_dropped():
    lengths, drafting = DraftLengths(4), 0.0
    for call in range(40):
        length, rounds = lengths.choose(None)
        seconds = rounds * PLAIN * (6.5 if length else 1.7 if call < 5 else 1)
        lengths.note(length, seconds, Tally(rounds, rounds * length))
        drafting += seconds * (length > 0) * (call >= 4)
        if call > 4 and not lengths.is_timing and not length:
            break
    assert 0 < drafting < 0.15


def test_it_follows_a_text_that_changes():
    lengths, compiled = DraftLengths(4), set()
    for chance in (0.05, 0.95, 0.05):
        decode(lengths, 3000, chance, 0.2, compiled)
        assert decode(lengths, 3000, chance, 0.2, compiled) < 1.1 * least_seconds(chance, 0.2, 4)


def test_a_stream_gets_calls_no_longer_than_it_asks_for():
    lengths = DraftLengths(4)
    decode(lengths, 1000, 0.05, 0.2, set())
    assert lengths.choose(0)[1] == 1 and lengths.choose(5 * PLAIN)[1] <= 5
