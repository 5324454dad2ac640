"""DPO against a few lines of PyTorch, which read the pairs through transformers' own template."""

import json

import jax
import pytest
import transformers

import loopjax

torch = pytest.importorskip("torch")

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else ';' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}
PAIRS = [(f"{n} + {n}?", f"It is {2 * n}.", "No" * n) for n in range(1, 6)]


def turn(role, text):
    return [{"role": role, "content": text}]


def test_the_loss_and_the_accuracy_are_those_of_pytorch(drawn_model, tmp_path):
    policy = drawn_model(loops=1, blocks=2, ffn="swiglu", context=64)
    policy.tokenizer = policy.tokenizer.with_template(TEMPLATE)
    loopjax.export(policy, tmp_path / "policy")
    loopjax.export(jax.tree.map(lambda x: 0.9 * x, policy), tmp_path / "reference")
    for name, pairs in (("train", PAIRS), ("valid", [("Other?", "Yes", "No")])):
        rows = (
            {"prompt": turn("user", asked)}
            | {"chosen": turn("assistant", good), "rejected": turn("assistant", bad)}
            for asked, good, bad in pairs
        )
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"init.source": "policy", "train.teacher": "reference"}
    keys |= {"data.train": "train.jsonl", "data.valid": "valid.jsonl"}
    keys = {key: str(tmp_path / name) for key, name in keys.items()}
    # The pairs fill two rows, so the one step reads each of them once.
    keys |= {"train.steps": 1, "train.batch_size": 2, "train.length": 64, "objective.beta": 0.5}
    loopjax.train("finetune:dpo", tmp_path / "run", keys | ONE_DEVICE)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "policy")
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = load(tmp_path / "policy"), load(tmp_path / "reference")

    def reward(asked, answer):
        chat = turn("user", asked)
        first = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids)
        ids = torch.tensor(
            tokenizer.apply_chat_template(chat + turn("assistant", answer)).input_ids
        )
        logs = (model(ids[None]).logits[0, first - 1 : -1].log_softmax(-1) for model in models)
        own, other = (each.gather(1, ids[first:, None]).sum() for each in logs)
        return 0.5 * (own - other).detach()

    margins = torch.stack([reward(asked, good) - reward(asked, bad) for asked, good, bad in PAIRS])
    [logged] = loopjax.read_metrics(tmp_path / "run")
    expected = -torch.nn.functional.logsigmoid(margins).mean().item()
    assert abs(expected - 0.693) > 0.01 and logged["loss"] == pytest.approx(expected, abs=1e-4)
    assert logged["preference_accuracy"] == pytest.approx((margins > 0).float().mean().item())
