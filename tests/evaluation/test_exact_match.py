import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import loopjax
from loopjax.cli import main
from loopjax.data.tokenizer import Tokenizer
from loopjax.evaluation import exact_match
from loopjax.generation.result import Generated

pytestmark = pytest.mark.interpreted

LLAMA3 = Path(__file__).parents[1] / "pretrained" / "folders" / "llama3"


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def scored(monkeypatch, tmp_path):
    """Evaluates a model that thinks by its template, and that writes `output` in full."""
    folder = shutil.copytree(LLAMA3, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|done|>{% endif %}"
        "{% if m.role == 'user' and enable_thinking %}<think>{% endif %}{% endfor %}"
    )
    model = loopjax.load(folder)

    def score(output, reference, task="answers", **options):
        [ids] = model.tokenizer.encode_prompts([output], start=False)
        written = Generated([*ids.tolist(), model.tokenizer.end_tokens[0]], [], [], 1)
        monkeypatch.setattr(exact_match, "generate", lambda *_, **__: [written])
        path = saved(tmp_path / "a.jsonl", [{"question": "Why?", "answer": reference}])
        rows = loopjax.evaluate(model, {task: path}, **options)
        return {row["metric"]: row["value"] for row in rows}

    return score


def test_thinking_is_no_part_of_an_answer(scored):
    for output, reference, options, right in [
        ("<think>\n\n</think>\n\nyes", "yes", {}, True),
        ("yes", "<think>Hm.</think> yes", {}, True),
        ("<think>#### 3</think>It is 4", "#### 4", {}, True),
        ("<think>It is 4", "#### 4", {}, False),
        ("It is 4", "#### 4", {}, True),
        ("It is 4", "#### 4", {"enable_thinking": True}, False),
        ("3</think>It is 4", "#### 4", {"chat_template_args": {"enable_thinking": True}}, True),
        ("<think>yes", "<think>yes", {}, False),
        ("Use <think>.", "Use <think>.", {}, True),
        ("no<|turn|>yes", "yes", {"think_end_token": "<|turn|>"}, True),
        ("[THINK]4", "#### 4", {"think_end_token": "[/THINK]"}, False),
        ("#### Notes\nNone.", "#### Notes\nNone.", {}, True),
    ]:
        assert scored(output, reference, **options)["exact_match"] == right, output


def test_gsm8k_has_the_harness_figures_beside_ours(scored):
    names = ("exact_match", "strict_match", "flexible_extract")
    for output, options, expected in [
        ("#### 18\nQuestion: 2", {}, [1, 1, 1]),
        ("It is 18.</s>2", {}, [1, 0, 1]),
        ("#### 18.00", {}, [1, 0, 0]),
        ("<think>#### 2</think>#### 18", {}, [1, 0, 1]),
        ("Question: #### 2</think>#### 18", {"think_end_token": "</think>"}, [1, 1, 1]),
    ]:
        found = scored(output, "So\n#### 18", "gsm8k_answers", **options)
        assert [found[name] for name in names] == expected, output


def test_a_thinking_option_that_cannot_apply_is_refused(scored):
    for task, options, message in [
        ("gsm8k_answers", {"enable_thinking": False}, "enable_thinking has no effect on the task"),
        ("text", {"think_end_token": "x"}, "think_end_token has no effect"),
        ("text", {"generation_config": False}, "generation_config has no effect"),
        ("answers", {"chat_template_args": {"think": 1}}, "template does not read it"),
        ("answers", {"think_end_token": 9999}, "the id of one of the model's tokens"),
    ]:
        with pytest.raises(loopjax.UserError, match=message):
            scored("", "#### 1", task, **options)
    with pytest.raises(loopjax.UserError, match="no effect on a prompt that is not a chat"):
        loopjax.generate(loopjax.load(LLAMA3), ["a"], enable_thinking=False)


def test_each_depth_is_scored_on_what_generate_writes_there(random_model, tmp_path):
    model, prompts = random_model("tmlt"), ["a=", "bc+", "d?", "ef"]
    texts = {n: loopjax.generate(model, prompts, 3, loops=n) for n in (1, 3)}
    references = [*texts[3][:3], "never"]
    rows = [{"prompt": p, "answer": a} for p, a in zip(prompts, references, strict=True)]
    tasks, outputs = {"answers": saved(tmp_path / "a.jsonl", rows)}, tmp_path / "new/outputs.jsonl"
    for _ in range(2):  # It may replace its own file.
        results = loopjax.evaluate(model, tasks, loops=[1, 3], max_new_tokens=3, outputs=outputs)
    assert [row["output"] for row in read(outputs)] == texts[1] + texts[3]
    found = {row["loops"]: row["value"] for row in results if row["metric"] == "exact_match"}
    expected = {n: np.mean(np.char.strip(texts[n]) == np.char.strip(references)) for n in texts}
    assert found == expected and found[1] != found[3]

    with pytest.raises(loopjax.UserError, match="would be lost"):
        loopjax.evaluate(model, tasks, outputs=tasks["answers"])
    with pytest.raises(loopjax.UserError, match="outputs has no effect"):
        loopjax.evaluate(model, {"text": Path(__file__)}, outputs=outputs)


def test_cut_prompts_and_unfinished_answers_are_counted(random_model, tmp_path, monkeypatch):
    model, prompts = random_model("tmlt"), ["a=", "bc+", "d?", "e" * 30]
    kept = [list(prompt[-29:].encode()) for prompt in prompts]
    written = loopjax.generate(model, kept, 3, stop_tokens=())
    # With the first answer's last token as the end token, that answer ends just in time.
    monkeypatch.setattr(Tokenizer, "end_tokens", (end := written[0][-1],))
    ran_out = [end not in new for new in written]
    assert any(ran_out)

    path = saved(tmp_path / "a.jsonl", [{"prompt": prompt, "answer": "x"} for prompt in prompts])
    outputs = tmp_path / "outputs.jsonl"
    rows = loopjax.evaluate(model, {"answers": path}, max_new_tokens=3, outputs=outputs)
    assert {(row["cut_prompts"], row["cut_answers"]) for row in rows} == {(1, sum(ran_out))}
    assert [row["cut_answer"] for row in read(outputs)] == ran_out
    assert [row["cut_prompt"] for row in read(outputs)] == [False, False, False, True]


def test_shots_are_earlier_turns_and_gsm8k_has_the_harness_wording(tmp_path, capsys):
    rows = [{"question": f"{n}?", "answer": f"So\n#### {n}"} for n in (1, 2)]
    path, outputs = saved(tmp_path / "a.jsonl", rows), tmp_path / "outputs.jsonl"
    tasks = ["--task", f"answers={path}", f"gsm8k_answers={path}", "--shots", "1", "--limit", "1"]
    main(["eval", str(LLAMA3), *tasks, "--max-new-tokens", "4", "--outputs", str(outputs)])
    chat, plain = (row["prompt"] for row in read(outputs))
    turns = "user\n2?<|done|>\n<|turn|>assistant\nSo\n#### 2<|done|>\n<|turn|>user\n1?<|done|>\n"
    assert chat.endswith(f"{turns}<|turn|>assistant\n")
    assert plain.endswith("Question: 2?\nAnswer: So\n#### 2\n\nQuestion: 1?\nAnswer:")
    assert capsys.readouterr().out.count("exact_match") == 2


def test_a_reference_that_is_stored_as_a_number_is_compared_as_one(scored):
    for output, reference, right in [
        ("6", 6.0, True),
        ("6.0", 6, True),
        ("2.50", 2.5, True),
        ("7", 6, False),
        ("5 or 6", 6, False),
        ("6.0", "6", False),
    ]:
        assert scored(output, reference)["exact_match"] == right, output


def test_rows_and_fields_that_are_not_scored_are_reported(monkeypatch, tmp_path, caplog):
    caplog.set_level("INFO", "loopjax")
    monkeypatch.setattr(exact_match, "generate", lambda *_, **__: [Generated([5], [], [], 1)])
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
    calling = {"messages": [{"role": "user", "content": "a"}, call]}
    path = saved(tmp_path / "a.jsonl", [calling, {"prompt": "a", "answer": "b", "choices": "bc"}])
    rows = loopjax.evaluate(LLAMA3, {"answers": path})
    assert {row["metric"]: row["value"] for row in rows}["unscored_items"] == 1
    assert rows[0]["items"] == 1 and "left out: choices" in caplog.text
    with pytest.raises(loopjax.UserError, match=r"Every row .* ends in a tool call"):
        loopjax.evaluate(LLAMA3, {"answers": saved(path, [calling])})


def test_a_run_is_scored_by_its_own_fields_and_a_setting_s_length(tmp_path, capsys):
    (table := tmp_path / "a.csv").write_text("src,tgt\na,x\nb,y\n")
    settings = {"init.source": str(LLAMA3), "data.train": str(table), "data.field": "src,tgt"}
    settings |= {"train.steps": 1, "train.batch_size": 8, "train.length": 64}
    settings |= {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}
    loopjax.train("finetune:answers", tmp_path / "run", settings)
    outputs = tmp_path / "out.jsonl"
    command = ["eval", str(tmp_path / "run"), "--task", f"answers={table}", "--mesh", "1,1,1"]
    command += ["--outputs", str(outputs), "--generation-config", '{"max_new_tokens": 1}']
    for more in ([], ["--step", "1"]):
        main(command + more)
        rows = read(outputs)
        outputs.unlink()
        assert [(row["reference"], row["cut_answer"]) for row in rows] == [("x", True), ("y", True)]
    with pytest.raises(loopjax.UserError, match="--max-new-tokens"):
        loopjax.evaluate(tmp_path / "run", {"answers": table}, generation_config={"max_length": 9})
