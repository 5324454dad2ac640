"""TRM and HRM, with the fields of the authors' `arch` section and of their data's sizes."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import ClassVar

from loopjax.errors import require
from loopjax.model.config import ModelConfig
from loopjax.pretrained.mapping import CheckpointMapping, Fields, require_implemented
from loopjax.pretrained.tensors import Tensor, linear, query_key_value, same

INNER = "_orig_mod.model.inner"


def _inner_width(inputs: int, expansion: float) -> int:
    return 256 * math.ceil(round(2 * inputs * expansion / 3) / 256)


class TRM(CheckpointMapping):
    model_type = "trm"
    renamed: ClassVar = {
        "vocab_size": "vocab_size",
        "seq_len": "context",
        "hidden_size": "width",
        "num_heads": "heads",
        "L_layers": "blocks",
        "halt_max_steps": "loops",
        "rms_norm_eps": "norm_eps",
        "rope_theta": "rotary_base",
        "num_puzzle_identifiers": "identifiers",
    }
    defaults: ClassVar = {
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "expansion": 4,
        "pos_encodings": "rope",
        "puzzle_emb_len": 16,
    }
    fixed: ClassVar = {
        "ffn": "swiglu",
        "norm_placement": "post",
        "norm_gains": False,
        "visibility": "bidirectional",
        "tie_head": False,
    }
    options: ClassVar = {"no_ACT_continue": (True,)}
    # Fields that are options of the cell.
    cell_options: ClassVar = {"H_cycles": "cycles", "L_cycles": "latent_steps"}
    head = f"{INNER}.lm_head"
    recomputed = r".*\.(cos|sin)_cached"
    # torch.compile adds it.
    optional_prefix = "_orig_mod."

    def settings(self, fields: Fields) -> Fields:
        settings = super().settings(fields)
        size = fields.get("puzzle_emb_ndim", fields["hidden_size"])
        for name in (*self.cell_options, "puzzle_emb_len", "hidden_size", "seq_len"):
            require(type(fields.get(name)) is int, f"the field {name} must be a whole number.")
        require(type(size) is int, "the field puzzle_emb_ndim must be a whole number.")
        expansion, width = fields["expansion"], max(1, fields["hidden_size"])
        require(
            isinstance(expansion, Real) and 0 < float(expansion) < 2**10,
            "the field expansion must be a positive number.",
        )
        require_implemented("pos_encodings", fields["pos_encodings"], ("rope", "none"))
        loss = fields["loss"] if isinstance(fields.get("loss"), dict) else {}
        losses = "stablemax_cross_entropy", "softmax_cross_entropy"
        require_implemented("loss_type", loss_type := loss.get("loss_type", losses[0]), losses)

        registers = (fields["puzzle_emb_len"] or math.ceil(size / width)) if size else 0
        options = {ours: fields[theirs] for theirs, ours in self.cell_options.items()}
        if mixes := fields.get("mlp_t"):
            options["mixer_width"] = _inner_width(registers + fields["seq_len"], expansion)
        return settings | {
            "cell": self.model_type,
            "block": "mixer" if mixes else None,
            "options": options,
            "positions": "rotary" if fields["pos_encodings"] == "rope" and not mixes else "none",
            "ffn_width": _inner_width(width, expansion),
            "embedding_scale": math.sqrt(width),
            "registers": registers,
            "identifiers": settings["identifiers"] if size else 0,
            "identifier_width": None if size in (0, width) else size,
            "softmax": loss_type.removesuffix("_cross_entropy"),
        }

    def fields(self, config: ModelConfig) -> Fields:
        usual = _inner_width(config.width, 4) == config.hidden_width
        return super().fields(config) | {
            **{theirs: config.options.get(ours) for theirs, ours in self.cell_options.items()},
            "expansion": 4 if usual else 1.5 * config.hidden_width / config.width,
            "pos_encodings": "rope" if config.positions == "rotary" else "none",
            "mlp_t": config.block == "mixer",
            "puzzle_emb_len": config.registers,
            "puzzle_emb_ndim": config.identifier_size if config.identifiers else 0,
            "loss": {"loss_type": f"{config.softmax}_cross_entropy"},
        }

    def tensors(self, config: ModelConfig) -> Iterator[Tensor]:
        yield same(f"{INNER}.embed_tokens.embedding_weight", "embedding")
        yield same(f"{INNER}.puzzle_emb.weights", "identifier_vectors")
        yield same(f"{INNER}.H_init", "groups.0.first_answer")
        yield same(f"{INNER}.L_init", "groups.0.first_latent")
        yield from linear(f"{INNER}.q_head", "groups.0.halt")
        for theirs, ours, count in (
            ("L_level", "blocks", config.blocks),
            ("H_level", "answer_blocks", config.options.get("answer_blocks", 0)),
        ):
            for index in range(count):
                key, block = f"{INNER}.{theirs}.layers.{index}", f"groups.0.{ours}.{index}"
                yield from linear(f"{key}.self_attn.qkv_proj", *query_key_value(block))
                yield from linear(f"{key}.self_attn.o_proj", f"{block}.attention.out")
                for mlp, own in (("mlp", f"{block}.ffn"), ("mlp_t", f"{block}.mixer")):
                    yield from linear(f"{key}.{mlp}.gate_up_proj", f"{own}.gate", f"{own}.up")
                    yield from linear(f"{key}.{mlp}.down_proj", f"{own}.down")


class HRM(TRM):
    model_type = "hrm"
    # 0: as many registers as an identifier's vector fills.
    defaults: ClassVar = TRM.defaults | {"puzzle_emb_len": 0}
    options: ClassVar = {}
    cell_options: ClassVar = TRM.cell_options | {"H_layers": "answer_blocks"}


CHECKPOINTS = {"trm": TRM(), "hrm": HRM()}
_CYCLE = {"cycles": 1, "latent_steps": 1}
_EXAMPLE = TRM.fixed | {"ffn_width": 256, "embedding_scale": 4.0, "options": _CYCLE}
EXAMPLES = {
    "trm": _EXAMPLE | {"cell": "trm", "registers": 2, "identifiers": 3},
    "trm:mixer": _EXAMPLE | {"cell": "trm", "block": "mixer", "positions": "none"},
    "hrm": _EXAMPLE | {"cell": "hrm", "options": _CYCLE | {"answer_blocks": 1}},
}
