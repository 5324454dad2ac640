"""Writes the tiny folders beside this file, with what transformers and the harness make of them."""

import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from safetensors.numpy import save_file

from loopjax.data.bpe import byte_level_spec

HERE = Path(__file__).parent
NEW_TOKENS, HARNESS_LENGTH = 10, 48

TURNS = """\
{{ bos_token }}
{%- for m in messages %}
    {% if m.role == 'system' and not loop.first %}{{ raise_exception('Too late') }}{% endif %}
<|turn|>{{ m.role }}
{% generation %}{{ m.content | trim }}{% endgeneration %}<|done|>
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{% endif %}
"""
NO_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m['role'] == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "{{ m['role'][0] }}: {{ m['content'] }}{{ '<|turn|>' if loop.index is odd else eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
COUNTED = (
    "{% set seen = namespace(users=0) %}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ {'é<': m.content, 'a': 1} | tojson }}{% continue %}{% endif %}"
    "{% set seen.users = seen.users + (m.role == 'user') %}"
    "<|turn|>{{ seen.users }} {{ m.content }}{{ pad_token if tools is none }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|><think>{% endif %}"
)

TEXTS = [
    "the cat",
    " the 12  3\n\n1. at",
    "the<|turn|>the <|done|> cat<think>at<extra>",
    "Zoe\u0308 猫",
    "",
]
CHATS = [
    [{"role": "user", "content": "the cat"}],
    [{"role": "system", "content": "é"}, {"role": "user", "content": " at 12 "}],
    [
        {"role": "user", "content": "the"},
        {"role": "assistant", "content": "猫"},
        {"role": "user", "content": "at "},
    ],
]
PAIRS = [
    ("the cat", " at"),
    ("the ", "cat"),
    ("", "the cat"),
    ("", "<s>the"),
    ("<s>the", " cat"),
    ("<|endoftext|>the", " cat"),
    ("the<|turn|>", "at<|done|>"),
    ("the 12 cat " * 12, " at"),
]
DOCUMENTS = ["the cat", "the<|turn|>at", "<s>the", "Zoë 猫 the 12 cat\n" * 7]
STRIPPING = {"content": "<|done|>", "special": True, "lstrip": True, "rstrip": True}
# Changes to a folder's JSON files, for which only the tokenizer is recorded.
CHANGES = {
    "llama2": [
        {"tokenizer_config.json": {"legacy": True}},
        {"tokenizer_config.json": {"add_prefix_space": False}},
        {"tokenizer_config.json": {"add_bos_token": False, "add_eos_token": True}},
        {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}},
        {"tokenizer_config.json": {"split_special_tokens": True}},
        {"tokenizer.json": {"post_processor": None}},
        {"special_tokens_map.json": {"eos_token": "<|done|>", "pad_token": "<extra>"}},
    ],
    "llama3": [
        {"tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
        {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}},
        {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<extra>"}}},
        {"tokenizer_config.json": {"added_tokens_decoder": {266: STRIPPING}}},
    ],
    "qwen2": [
        {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"}},
        {"special_tokens_map.json": {"bos_token": "<|turn|>"}},
    ],
    "qwen3": [
        {"tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}},
    ],
}


def token(content, special=True, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, "special": special} | plain | flags


def starting(index):
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [index], "tokens": ["<s>"]}},
    }


def byte_level(*special):
    merges = [(b"t", b"h"), (b"th", b"e"), (b" ", b"the"), (b"a", b"t"), (b"1", b"2")]
    spec = byte_level_spec([*merges, (b"\n", b"\n"), (b" ", b" ")])  # <|endoftext|> is 263.
    spec["added_tokens"] += [token(text) | {"id": i} for i, text in enumerate(special, 264)]
    digits = {"type": "Digits", "individual_digits": True}
    steps = {"type": "Sequence", "pretokenizers": [digits, spec["pre_tokenizer"]]}
    return spec | {"pre_tokenizer": steps}


def byte_fallback():
    special = ["<unk>", "<s>", "</s>", "<|turn|>"]
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["a", "t"], ["▁", "at"]]
    pieces = [*special, *(f"<0x{n:02X}>" for n in range(256)), *"▁thea", *map("".join, merges)]
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    normalizers = [{"type": "Prepend", "prepend": "▁"}, spaces]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return {
        "version": "1.0",
        "added_tokens": [token(text) | {"id": index} for index, text in enumerate(special)],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "post_processor": starting(1),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges},
    }


def listed(*tokens):
    return {"added_tokens_decoder": dict(enumerate(tokens, 263))}


SIZES = {
    "vocab_size": 274,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
}
SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_TOKENS = [token(text) for text in ("<|endoftext|>", "<|turn|>", "<|done|>")]
FOLDERS = {
    "llama2": {
        "config.json": {"model_type": "llama", "bos_token_id": 1, "eos_token_id": [2, 3]},
        "tokenizer.json": byte_fallback(),
        "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "chat_template": NO_SYSTEM},
        "special_tokens_map.json": {
            "pad_token": {"content": "<unk>", "normalized": False},
            "additional_special_tokens": ["<|done|>"],
        },
        "added_tokens.json": {"<think>": 270},
    },
    "llama3": {
        "config.json": {
            "model_type": "llama",
            "head_dim": 16,
            "rope_theta": 500.0,
            "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 64}
            | SCALING,
            "bos_token_id": 264,
            "eos_token_id": 263,
        },
        "generation_config.json": {"bos_token_id": 264, "eos_token_id": [263, 266]},
        "tokenizer.json": byte_level("<s>", "<|turn|>", "<|done|>")
        | {"post_processor": {"type": "Sequence", "processors": [starting(264)]}},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "<|done|>",
            "chat_template": "The file comes first.",
        },
        "chat_template.jinja": TURNS,
    },
    "qwen2": {
        "config.json": {
            "model_type": "qwen2",
            "sliding_window": 8,
            "use_sliding_window": False,
            "bos_token_id": 263,
            "eos_token_id": 263,
        },
        "generation_config.json": {"eos_token_id": [265, 263], "pad_token_id": 263},
        "tokenizer.json": byte_level("<|turn|>"),
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "bos_token": None,
            "eos_token": "<|done|>",
            "chat_template": [{"name": "default", "template": TURNS}],
            **listed(*QWEN_TOKENS[:2], token("<|done|>", rstrip=True), token("<think>", False)),
        },
    },
    "qwen3": {
        "config.json": {
            "model_type": "qwen3",
            "head_dim": 12,
            "attention_bias": True,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
            "eos_token_id": 265,
        },
        "tokenizer.json": byte_level("<|turn|>", "<|done|>"),
        "tokenizer_config.json": {"eos_token": "<|done|>", **listed(*QWEN_TOKENS)},
        "chat_template.jinja": COUNTED,
        "additional_chat_templates/turns.jinja": TURNS,
    },
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content) + "\n"
        (folder / name).write_text(text, encoding="utf-8")


def write_weights(folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.normal_("norm" in name, 0.1 if "embed" in name else 0.4)
        if "embed" in name or "lm_head" in name:
            weight[132:256] *= 0.3  # Fewer outputs are bytes that spell nothing.
    weights = {name: weight.numpy() for name, weight in model.named_parameters()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def read_text(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(text).input_ids for text in TEXTS]
    return {
        "names": tokenizer.special_tokens_map,
        "texts": TEXTS,
        "ids": ids,
        "decoded": tokenizer.batch_decode(ids, skip_special_tokens=True),
    }


def read_changed(files, change):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), files | {name: files.get(name, {}) | change[name] for name in change})
        return {"change": change} | read_text(folder)


def read_chats(model, tokenizer):
    for chat in CHATS:
        if chat[0]["role"] == "system" and tokenizer.chat_template == NO_SYSTEM:
            continue
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        ids = inputs["input_ids"]
        whole = model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)
        new = whole[0, len(ids) :].tolist()
        reply = tokenizer.decode(new, skip_special_tokens=True)
        yield {"messages": chat, "ids": ids, "new": new, "reply": reply}


def read_harness(folder):
    # Its cache of logits misreads requests that split the same tokens at different places.
    options = {"dtype": "float32", "max_length": HARNESS_LENGTH, "logits_cache": False}
    lm = HFLM(str(folder), device="cpu", **options)

    def ask(kind, requests):
        results = getattr(lm, kind)([Instance(kind, {}, request, 0) for request in requests])
        return {"requests": requests, "results": results}

    prompts = [*TEXTS[:2], "the<|turn|>at", "<s>the", "the 猫 cat " * 12]
    writing = [(text, {"until": [], "max_gen_toks": NEW_TOKENS}) for text in prompts]
    wholes = ask("generate_until", writing)["results"]
    for (text, options), whole in zip(writing[:], wholes, strict=True):
        writing.append((text, options | {"until": [whole[4:6] or "x", "<|turn|>"]}))
    return {
        "max_length": HARNESS_LENGTH,
        "loglikelihood": ask("loglikelihood", PAIRS),
        "loglikelihood_rolling": ask("loglikelihood_rolling", [(text,) for text in DOCUMENTS]),
        "generate_until": ask("generate_until", writing),
        "chats": [[c, ends, lm.apply_chat_template(c, ends)] for c in CHATS for ends in (1, 0)],
    }


def record(folder, files):
    files = files | {"config.json": files["config.json"] | SIZES}
    shutil.rmtree(folder, ignore_errors=True)
    write(folder, files)
    write_weights(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(SIZES["vocab_size"], (1, 96))
    logits = model(tokens).logits[:, 7::8].contiguous()
    save_file({"tokens": tokens.numpy(), "logits": logits.numpy()}, folder / "expected.safetensors")
    packages = ("transformers", "tokenizers", "torch", "lm_eval")
    expected = {
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "end_tokens": model.generation_config.eos_token_id,
        "text": read_text(folder),
        "changed": [read_changed(files, change) for change in CHANGES[folder.name]],
        "chats": list(read_chats(model, transformers.AutoTokenizer.from_pretrained(folder))),
        "harness": None if folder.name == "qwen3" else read_harness(folder),
    }
    write(folder, {"expected.json": expected})


if __name__ == "__main__":
    with torch.no_grad():
        for name, files in FOLDERS.items():
            record(HERE / name, files)
