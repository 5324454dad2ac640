"""Through the official client, against `generate` and the pass without a cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

import loopjax

pytestmark = pytest.mark.interpreted

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé"}]
DEPTHS = [{}, {"loops": 1}, {"readout": "entropy", "threshold": 4.87}, {"loops": 2}]


def spelt(token):
    return chr(token) if token < 128 else "<|endoftext|>" if token == 256 else f"token_id:{token}"


def test_the_model_is_listed(client):
    [card] = client.models.list()
    assert (card.id, card.max_loops, card.readouts) == ("tiny", 3, ["entropy"])
    assert client.models.retrieve("tiny") == card


def test_sixteen_clients_at_once_get_what_each_gets_alone(model, server, client, decoding, http_to):
    def sampling(index):
        return {"temperature": 0.9, "seed": index} if index % 3 else {"temperature": 0}

    def ask(index):
        options = {"max_tokens": 4 + index, "extra_body": DEPTHS[index % 4], **sampling(index)}
        return client.completions.create(model="tiny", prompt=f"No. {index}", **options)

    decoding.clear()
    with ThreadPoolExecutor(16) as pool:
        replies = pool.map(ask, range(16))
        http_to(server).await_health(unfinished=16)
        decoding.set()
        replies = list(replies)

    for index, reply in enumerate(replies):
        options = DEPTHS[index % 4] | sampling(index)
        engine = loopjax.Engine(model, batch_size=4, readouts=["entropy"], alternatives=20)
        alone = engine.submit(f"No. {index}", 4 + index, **options)
        while engine.unfinished:
            engine.step()
        [choice], usage = reply.choices, reply.usage
        assert (choice.text, choice.finish_reason) == (alone.output, alone.finish_reason)
        counts = len(f"No. {index}"), len(alone.tokens)
        assert (usage.prompt_tokens, usage.completion_tokens) == counts
        assert usage.mean_depth == pytest.approx(np.mean(alone.depths))
    assert [replies[index].usage.mean_depth for index in (0, 1, 3)] == [3, 1, 2]
    assert 1 < replies[14].usage.mean_depth < 3


def test_several_prompts_and_samples_are_those_of_generate(model, client):
    def ask(**options):
        return client.completions.create(model="tiny", prompt=["a", "bcd"], n=2, **options)

    reply = ask(seed=7)
    expected = loopjax.generate(model, ["a", "a", "bcd", "bcd"], 16, temperature=1.0, seed=7)
    assert [choice.text for choice in reply.choices] == expected and len(set(expected)) == 4
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert reply.usage.prompt_tokens == 4
    assert ask().choices != ask().choices


def test_a_stream_is_the_whole_reply_in_pieces_and_never_shows_a_stop(client, decoding):
    asked = {"model": "tiny", "prompt": [104, 105], "max_tokens": 40, "seed": -1, "logprobs": 2}
    text = client.completions.create(**asked).choices[0].text
    assert "\N{REPLACEMENT CHARACTER}" in text
    stop = text[20:23]
    [whole] = client.completions.create(**asked, stop=[stop, "never"]).choices
    assert (whole.text, whole.finish_reason) == (text[: text.index(stop)], "stop")

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(**asked, stop=stop, **streamed)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    for name, values in whole.logprobs:
        assert [x for piece in pieces for x in getattr(piece.logprobs, name)] == values
    assert last.choices == [] and last.usage.completion_tokens == len(pieces) > 15


@pytest.mark.parametrize("depth", DEPTHS[::2] + DEPTHS[3:])
def test_log_probabilities_are_those_of_the_full_pass(model, client, full_logits, depth):
    asked = {"model": "tiny", "prompt": "Café, one", "echo": True, "logprobs": 3}
    reply = client.completions.create(**asked, max_tokens=6, seed=1, extra_body=depth)
    [choice], prompt = reply.choices, list("Café, one".encode())
    found, ids = choice.logprobs, {spelt(token): token for token in range(257)}
    tokens = [ids[token] for token in found.tokens]
    assert tokens[:10] == prompt and len(tokens) == 16
    assert choice.text == bytes(tokens).decode(errors="replace")
    assert found.text_offset[:11] == [0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9]

    expected = special.log_softmax(full_logits(model, tokens, **depth).astype(float), -1)
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    for place, token in enumerate(tokens[1:], 1):
        row = expected[place - 1]
        best = {spelt(each): row[each] for each in [*np.argsort(-row)[:3], token]}
        assert found.top_logprobs[place] == pytest.approx(best, abs=1e-4)
        assert found.token_logprobs[place] == found.top_logprobs[place][spelt(token)]

    only_scored = client.completions.create(**asked, max_tokens=0, extra_body=depth)
    assert only_scored.choices[0].logprobs.token_logprobs == found.token_logprobs[:10]
    assert only_scored.choices[0].text == "Café, one" and only_scored.usage.mean_depth is None


def test_a_chat_goes_through_the_template(model, client, full_logits):
    prompt = list("s:Be brief.;u:Hé;?a:".encode())
    [new] = loopjax.generate(model, [prompt], 64 - len(prompt))
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    asked = {"model": "tiny", "messages": [{"role": "developer", "content": parts}, CHAT[1]]}
    asked |= {"temperature": 0, "logprobs": True, "top_logprobs": 20}
    asked["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    [choice] = client.chat.completions.create(**asked).choices
    assert choice.message.content == model.tokenizer.decode(new)
    assert [each.token for each in choice.logprobs.content] == list(map(spelt, new))
    assert [each.bytes for each in choice.logprobs.content] == [
        list(spelt(token).encode()) if token < 128 or token == 256 else None for token in new
    ]
    row = special.log_softmax(full_logits(model, prompt)[-1].astype(float))
    likeliest = [each.logprob for each in choice.logprobs.content[0].top_logprobs]
    np.testing.assert_allclose(likeliest, np.sort(row)[:-21:-1], atol=1e-4)

    with client.chat.completions.stream(**asked, n=2) as stream:
        joined = stream.until_done().current_completion_snapshot.choices
    for each in joined:
        assert (each.message.role, each.message.content) == ("assistant", choice.message.content)
        assert each.finish_reason == choice.finish_reason


def test_parameters_that_ask_for_nothing_are_taken(client):
    asked = {"model": "tiny", "temperature": 0, "max_completion_tokens": 3}
    first = client.chat.completions.create(messages=CHAT, **asked).choices[0].message
    idle = {"top_p": 1, "seed": 3, "frequency_penalty": 0.0, "stop": None, "tools": [], "user": "x"}
    assert (
        client.chat.completions.create(messages=CHAT, **asked, **idle).choices[0].message == first
    )
    client.chat.completions.create(messages=[*CHAT, first.model_dump(), CHAT[1]], **asked)


def test_the_servers_settings_give_way_to_a_requests(model, serve, http_to):
    settings = {"temperature": 0.5, "top_k": 3, "max_new_tokens": 5}
    with serve(generation_config=settings) as server:
        for asked, options in [
            ({"seed": 1}, {"seed": 1} | settings),
            ({"seed": 1, "top_k": 9}, {"seed": 1} | settings | {"top_k": 9}),
            ({"temperature": 0, "max_tokens": 7}, {"max_new_tokens": 7}),
        ]:
            _, reply = http_to(server)({"prompt": "a", **asked})
            assert [reply["choices"][0]["text"]] == loopjax.generate(model, ["a"], **options)
