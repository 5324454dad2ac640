"""A looped language model whose learning rate carries across widths and numbers of loops."""

from ml_collections import ConfigDict

from loopjax.config import family_config

SHARED = {
    "model.prelude": 1,
    "model.blocks": 1,
    "model.tie_head": False,
    "model.embedding_std": 1.0,
    "model.residual_scaling": 1.0,
    "optimizer.kind": "muon",
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.25,
    "optimizer.final_share": 0.0,
}


def _sized(width: int, head: int, context: int, rows: int, steps: int, rate: float) -> dict:
    """It has a checkpoint wherever a run of a half or a quarter of the steps starts to cool."""
    return {
        "model.width": width,
        "model.heads": width // head,
        "model.ffn_width": 3 * width,
        "model.context": context,
        "optimizer.base_width": width,
        "optimizer.learning_rate": rate,
        "optimizer.warmup_steps": steps // 50,
        "train.batch_size": rows,
        "train.steps": steps,
        "train.checkpoint_every": 3 * steps // 16,
    }


SIZES = {
    "smoke": _sized(8, 4, 16, 8, 16, 1e-2) | {"data.valid_tokens": 256},
    "demo": _sized(32, 16, 32, 16, 1600, 2e-2) | {"data.valid_tokens": 2**14},
    "small": _sized(32, 16, 64, 16, 3200, 2e-2) | {"data.valid_tokens": 2**15},
    "paper": _sized(512, 64, 1024, 256, 16_000, 4e-3)
    | {
        "model.prelude": 2,
        "model.blocks": 4,
        "model.coda": 2,
        "model.vocab_size": 50304,
        "data.tokenizer": "openai-community/gpt2",
        "data.valid_tokens": 2**21,
        "train.needs_data": True,
    },
}


def get_config(variant: str = "demo") -> ConfigDict:
    return family_config(variant, SHARED, SIZES, {})
