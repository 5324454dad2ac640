"""The templates here are our own, and behave as released ones do."""

import copy
import json
import re
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, trainers

import loopjax
from loopjax.data.answer_layouts import Example
from loopjax.data.tokenizer import Tokenizer
from loopjax.data.turns import Marker, example_prompt
from loopjax.errors import UserError
from loopjax.generation.prompting import prompt_ids
from loopjax.runs.folder import RunFolder
from loopjax.studies.definition import Study
from loopjax.tasks import answers

pytestmark = pytest.mark.interpreted


class Template(NamedTuple):
    text: str
    # The token that ends a turn.
    end: str = "<end>"
    has_system: bool = True
    has_tools: bool = False


_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_TOOLS = "{% for t in tools or [] %}<go>tool {{ t | tojson }}<end>{% endfor %}"
_LAST_QUESTION = (
    "{% set n = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set n.last = loop.index0 %}{% endif %}{% endfor %}"
)

TEMPLATES = {
    # A start token, the date, trimmed text, and a turn's end that is not the model's own.
    "llama3": Template(
        "{{ bos_token }}<go>It is {{ strftime_now('%B %Y') }}<end>"
        + _TOOLS
        + "{% for m in messages"
        " %}<go>{{ m.role }}:\n\n{{ m.content | trim }}" + _CALLS + "<end>{% endfor %}"
        "{{ '<go>assistant:\n\n' if add_generation_prompt }}",
        has_tools=True,
    ),
    # A line feed follows each turn's end.
    "chatml": Template(
        _TOOLS + "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}" + _CALLS + "<end>\n"
        "{% endfor %}{{ '<go>assistant\n' if add_generation_prompt }}",
        has_tools=True,
    ),
    # Only answers to the last question keep their reasoning, and the last always has a block.
    "qwen3": Template(
        _LAST_QUESTION + _TOOLS + "{% for m in messages %}<go>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
        "{% set why = parts[0].replace('<think>', '').strip() if parts[1:] else '' %}"
        "{% if loop.index0 > n.last and (why or loop.last) %}<think>\n{{ why }}\n</think>\n\n"
        "{% endif %}{{ parts[-1].lstrip() }}" + _CALLS + "{% else %}{{ m.content }}{% endif %}"
        "<end>\n{% endfor %}{% if add_generation_prompt %}<go>assistant\n"
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}",
        has_tools=True,
    ),
    # The system's message joins the last question, but only until that is answered.
    "mistral": Template(
        _LAST_QUESTION + "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "{% if loop.index0 == n.last %}" + _TOOLS + "{% endif %}<go>"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
        "{% endif %}{{ m.content }}<end>{% elif m.role == 'tool' %}<go>={{ m.content }}<end>"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content | trim }}" + _CALLS + "{{ eos_token }}"
        "{% endif %}{% endfor %}",
        end="</s>",
        has_tools=True,
    ),
    # Another name for the assistant, no system's message, and turns that must alternate.
    "gemma": Template(
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}{{ raise_exception('Turns') }}"
        "{% endif %}<go>{{ m.role | replace('assistant', 'model') }}\n{{ m.content | trim }}<end>\n"
        "{% endfor %}{{ '<go>model\n' if add_generation_prompt }}",
        has_system=False,
    ),
    # The prompt opens the reasoning, which no answer keeps. Arguments must be text.
    "deepseek": Template(
        "{{ bos_token }}" + _TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}<end>"
        "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls or [] %}"
        "{{ '<call>' + c.function.name + ' ' + c.function.arguments + '</call>' }}{% endfor %}"
        "{{ eos_token }}{% else %}<go>{{ m.content }}{% endif %}{% endfor %}"
        "{{ '<end><think>\n' if add_generation_prompt }}",
        end="</s>",
        has_tools=True,
    ),
    # A chat that asks for nothing is closed with the end of text.
    "huginn": Template(
        "{{ bos_token }}{% for m in messages %}<go>{{ m.role | replace('assistant', 'Raven') }}\n\n"
        "{{ m.content | trim }}<end>{% endfor %}"
        "{{ '<go>Raven\n\n' if add_generation_prompt else eos_token }}"
    ),
    # Nothing but text ends a turn, and the prompt ends with a space that a word would take up.
    "alpaca": Template(
        "{% for m in messages %}# {{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{{ '# assistant: ' if add_generation_prompt }}",
        end="</s>",
    ),
    # A space comes before the end token, and each question has a start token.
    "llama2": Template(
        "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} </s>"
        "{% else %}{{ bos_token }}[ {{ m.content | trim }} ]{% endif %}{% endfor %}",
        end="</s>",
    ),
}
WORDS = ("a", "an", "ant", "tan", "é", "42", "{x}", '"', "\n")


def tokenizer_folder(folder: Path, template: str | None, spaces: bool = False) -> Path:
    """With `spaces`, it puts a space before a text, as SentencePiece does."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if spaces:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
        alphabet = [*map(chr, range(33, 127)), "\n", "é"]
    else:
        words = pre_tokenizers.Split(tokenizers.Regex(r"\s*\n| ?\S+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "</s>", "<go>", "<end>"]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f" {word}" for word in WORDS] + ["\n\n"], trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config |= {"chat_template": template} if template else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)
SHORT = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map(" ".join).filter(str.strip)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "tide", "arguments": arguments}}


@st.composite
def chats(draw, template):
    chat, variables = [], {}
    if template.has_system and draw(st.booleans()):
        chat.append(said("system", draw(texts)))
    if template.has_tools and draw(st.booleans()):
        variables["tools"] = [TOOL]
    if not (thinks := draw(st.booleans())):
        variables["enable_thinking"] = False
    for _ in range(draw(st.integers(1, 3))):
        chat.append(said("user", draw(texts)))
        if "tools" in variables and draw(st.booleans()):
            calls = [call(port=port) for port in draw(st.lists(texts, min_size=1, max_size=2))]
            chat += [said("assistant", "", tool_calls=calls), said("tool", draw(texts))]
        reasoning = f"<think>\n{draw(texts)}\n</think>\n\n" * (thinks and draw(st.booleans()))
        chat.append(said("assistant", reasoning + draw(texts)))
    turns = [n for n, message in enumerate(chat) if message["role"] == "assistant"]
    untrained = draw(st.frozensets(st.sampled_from(turns))) - {turns[-1]}
    return Example(chat, True, "here", variables, untrained)


def spans(marked):
    """Each run of tokens that have a loss, with all that comes before it."""
    for ids, is_answer in marked:
        edges = np.flatnonzero(np.diff(np.r_[0, is_answer, 0]))
        for start, stop in edges.reshape(-1, 2):
            yield ids[:start].tolist(), ids[start:stop].tolist()


def essence(text):
    """Templates differ in their spaces, and in who opens the reasoning."""
    return re.sub(r"^</think>", "", "".join(text.split()).removeprefix("<think>"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_prompts_are_those_of_transformers_and_only_answers_have_a_loss(tmp_path, name):
    from transformers import AutoTokenizer

    template = TEMPLATES[name]
    folder = tokenizer_folder(tmp_path, template.text, spaces=name in ("mistral", "llama2"))
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)

    @given(chats(template))
    def check(example):
        chat = copy.deepcopy(example.messages)
        for each in (each for message in chat for each in message.get("tool_calls", ())):
            if name == "deepseek":
                arguments = each["function"]["arguments"]
                each["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        turns = [n for n, each in enumerate(chat) if each["role"] == "assistant"]
        turns = [turn for turn in turns if turn not in example.untrained]
        marker = Marker(ours)
        found = list(spans(sequences := marker.marked(example)))
        for turn, (prompt, answer) in zip(turns, found, strict=True):
            assert prompt == theirs.apply_chat_template(
                chat[:turn], add_generation_prompt=True, return_dict=False, **example.variables
            )
            message = example.messages[turn]
            calls = (each["function"]["arguments"] for each in message.get("tool_calls", ()))
            calls = (f"<call>tide {json.dumps(x, ensure_ascii=False)}</call>" for x in calls)
            wanted = message["content"] + "".join(calls) + template.end
            assert essence(theirs.decode(answer)) == essence(wanted)
            assert marker.turn_ends == answer[-1:]
        assert example_prompt(ours, example).tolist() == found[-1][0]
        if name in ("llama3", "gemma", "huginn"):
            assert len(sequences) == 1

    check()


def trained(folder, template, *chat, spaces=False, joins_turns=True, **variables):
    tokenizer = Tokenizer.load(tokenizer_folder(folder, template, spaces))
    example = Example(list(chat), bool(template), "here", variables)
    found = Marker(tokenizer, joins_turns).marked(example)
    return [
        tuple(tokenizer.decode_verbatim(own, special=True) for own in (ids, ids[is_answer]))
        for ids, is_answer in found
    ]


@pytest.mark.parametrize(
    ("name", "answer", "loss"),
    [
        ("chatml", said("assistant", "42"), "42<end>"),
        ("huginn", said("assistant", "42"), "42<end>"),
        ("llama2", said("assistant", "42"), " 42 </s>"),
        ("alpaca", said("assistant", "ant"), "ant</s>"),
        ("chatml", said("assistant", "42</s>"), "42</s>"),
        ("qwen3", said("assistant", "42"), "<think>\n\n</think>\n\n42<end>"),
        ("deepseek", said("assistant", "42"), "\n</think>\n\n42</s>"),
        ("deepseek", said("assistant", "<think>\n4\n</think>\n\n42"), "4\n</think>\n\n42</s>"),
        ("deepseek", said("assistant", "4</think>42"), "4</think>42</s>"),
        ("deepseek", said("assistant", "42", reasoning_content="4"), "4\n</think>\n\n42</s>"),
    ],
)
def test_the_loss_is_on_what_the_model_should_write(tmp_path, name, answer, loss):
    [(_, found)] = trained(tmp_path, TEMPLATES[name].text, said("user", "Q"), answer)
    assert found == loss


@pytest.mark.parametrize("prompt", ["a:\n", "a ", "a=", "a"])
@pytest.mark.parametrize("answer", ["nt", " ant", "\n\nan"])
@pytest.mark.parametrize("spaces", [False, True])
def test_without_a_template_nothing_comes_between(tmp_path, prompt, answer, spaces):
    chat = said("user", prompt), said("assistant", answer)
    [(whole, _)] = trained(tmp_path, None, *chat, spaces=spaces)
    assert whole == f"{prompt}{answer}</s>"


def test_turns_stay_apart_for_a_model_that_reads_its_prompt_both_ways(tmp_path):
    chat = [said("user", "Q"), said("assistant", "1"), said("user", "Q"), said("assistant", "2")]
    assert [loss for _, loss in trained(tmp_path, PLAIN, *chat)] == ["1<end>2<end>"]
    apart = trained(tmp_path, PLAIN, *chat, joins_turns=False)
    assert [loss for _, loss in apart] == ["1<end>", "2<end>"]


def test_arguments_are_json_under_a_template_that_prints_them(tmp_path):
    printing = "{% for c in m.tool_calls or [] %}{{ c.function.arguments }}{% endfor %}<end>"
    chat = said("user", "Q"), said("assistant", "", tool_calls=[call(deep=True)])
    [(_, loss)] = trained(tmp_path, PLAIN.replace("<end>", printing), *chat)
    assert loss == '{"deep": true}<end>'


@pytest.mark.parametrize(
    ("template", "answer", "variables", "message"),
    [
        (PLAIN, {"tool_calls": [call()]}, {}, "leaves out a tool call"),
        (PLAIN, {"reasoning_content": "Hm"}, {}, "leaves out the answer's reasoning"),
        (PLAIN, {}, {"tools": [TOOL]}, "leaves out the row's 'tools'"),
        (PLAIN, {"content": "<s>old</s> new"}, {}, "continues after '</s>'"),
        (PLAIN.replace("messages", "messages[1:]"), {}, {}, "a message of the role 'system'"),
        (PLAIN.replace("messages", "messages[:2]"), {}, {}, "does not follow|answer's text"),
        (
            TEMPLATES["qwen3"].text,
            {"content": "<think>Hm</think>42"},
            {"enable_thinking": False},
            "If thinking is turned off",
        ),
    ],
)
def test_what_a_template_would_lose_is_refused(tmp_path, template, answer, variables, message):
    chat = said("system", "Be brief"), said("user", "Q"), said("assistant", "42") | answer
    with pytest.raises(UserError, match=f"here: .*({message})"):
        trained(tmp_path, template, *chat, **variables)


def test_generation_reads_a_chat_as_training_does(tmp_path, random_model):
    model = copy.copy(random_model("gpt2"))
    model.tokenizer = Tokenizer.load(tokenizer_folder(tmp_path, TEMPLATES["chatml"].text))
    older = {"name": "tide", "arguments": '{"port":"X"}'}
    parts = [{"type": "text", "text": text} for text in ("When", "?")]
    chat = [said("user", parts), said("assistant", None, function_call=older), said("function", 7)]
    assert model.tokenizer.decode(prompt_ids(model, chat)) == (
        'user\nWhen?\nassistant\n<call>tide {"port": "X"}</call>\ntool\n7\nassistant\n'
    )


@pytest.fixture
def on(monkeypatch):
    """Sets today's date."""

    def set_day(day):
        class Clock(datetime):
            now = classmethod(lambda cls: datetime.fromisoformat(day))

        monkeypatch.setattr(answers, "datetime", Clock)

    return set_day


@pytest.fixture
def dated_run(tmp_path, small_run):
    folder = tokenizer_folder(tmp_path / "tokenizer", "{{ strftime_now('%d') }}" + SHORT)
    (data := tmp_path / "a.jsonl").write_text('{"prompt": "a", "answer": "b"}')
    keys = {"task.kind": "answers", "data.train": str(data), "data.tokenizer": str(folder)}
    return small_run | keys | {"train.steps": 1}


def test_a_run_keeps_its_date_and_stops_at_the_end_of_a_turn(tmp_path, dated_run, on):
    run = RunFolder(tmp_path / "run")
    on("2025-03-01")
    loopjax.train("lm:smoke", run.path, dated_run)
    began = run.record()
    on("2025-03-02")
    loopjax.train(None, run.path, {"train.steps": 2})
    assert run.newest_step() == 2 and RunFolder(run.path).record()["inputs"] == began["inputs"]

    loopjax.export(run.path, tmp_path / "exported")
    for saved in (run.path, tmp_path / "exported"):
        tokenizer = loopjax.load(saved).tokenizer
        assert {tokenizer.special_tokens[end] for end in tokenizer.end_tokens} == {"</s>", "<end>"}
    example = Example([said("user", "a"), said("assistant", "b")], False, "")
    [(ids, _)] = Marker(tokenizer, date=began["config"]["data"]["date"]).marked(example)
    assert tokenizer.decode(ids) == "01ab"


@pytest.mark.slow
def test_a_study_that_goes_on_another_day_has_the_same_examples(tmp_path, dated_run, on):
    def measure(model, run):
        yield {"metric": "loops", "value": model.loops}

    config, conditions = loopjax.load_config("lm:smoke", dated_run), {}
    for day, name in (("2025-03-01", "first"), ("2025-03-02", "second")):
        on(day)
        conditions[name] = {"optimizer.learning_rate": 0.01 * (1 + len(conditions))}
        study = Study(config, dict(conditions), measure=measure, report=lambda *_: None)
        loopjax.study(study, tmp_path / "study")
    records = [RunFolder(file.parent).record() for file in tmp_path.glob("study/**/config.json")]
    assert [each["config"]["data"]["date"][:10] for each in records] == ["2025-03-01"] * 2
