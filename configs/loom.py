"""LOOM (arXiv 2610.01153). `loom:paper` is the model that it calls 350M, with 9 loops.

The authors step the optimizer after each segment of loops, and drop tokens past an expert's
capacity. Here a batch gives one step, and no token is dropped. It has not been trained at this
size.
"""

from ml_collections import ConfigDict

from loopjax.config import family_config
from loopjax_configs._recipes import SMOKE_RUN

SHARED = {
    "model.cell": "loom",
    "model.block": "loom",
    "model.ffn": "swiglu",
    "model.attention_gate": True,
    "model.tie_head": False,
    "model.residual_scaling": 0.5,
    "model.router": "sigmoid",
    "model.loop_routers": True,
    "model.balance_loss": 0.0,
    "model.balance_rate": 2e-3,
    "model.router_z_loss": 1e-3,
    "objective.kind": "segmented",
    "optimizer.weight_decay": 0.1,
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.1,
    "optimizer.final_share": 0.1,
}


def sized(width: int, heads: int, blocks: int, loops: int, context: int) -> dict:
    return {
        "model.width": width,
        "model.heads": heads,
        "model.kv_heads": heads // 2,
        "model.ffn_width": width,
        "model.blocks": blocks,
        "model.loops": loops,
        "model.context": context,
        "model.embedding_std": width**-0.5,
        "model.embedding_scale": width**0.5,
    }


def experts(routed: int, chosen: int, shared: int) -> dict:
    keys = "model.experts", "model.experts_per_token", "model.shared_experts"
    return dict(zip(keys, (routed, chosen, shared), strict=True))


SIZES = {
    "smoke": sized(16, 2, 1, 3, 16) | experts(4, 2, 1) | SMOKE_RUN | {"objective.segment_loops": 2},
    "demo": sized(64, 2, 2, 6, 64)
    | experts(8, 2, 1)
    | {
        "optimizer.learning_rate": 5e-3,
        "optimizer.warmup_steps": 30,
        "data.valid_tokens": 2**13,
        "train.batch_size": 8,
        "train.steps": 300,
    },
    "paper": sized(512, 8, 10, 9, 1024)
    | experts(30, 6, 2)
    | {
        "model.vocab_size": 49152,
        "data.train": "fineweb-edu",  # a folder of shards
        "data.tokenizer": "HuggingFaceTB/SmolLM-360M",
        "data.valid_tokens": 2**20,
        "optimizer.learning_rate": 2e-4,
        "optimizer.warmup_steps": 1000,
        "train.batch_size": 1024,
        "train.steps": 10_000,
        "train.needs_data": True,
        "train.validate_every": 500,
        "train.checkpoint_every": 500,
    },
}


def get_config(variant: str = "demo") -> ConfigDict:
    return family_config(variant, SHARED, SIZES, {})
