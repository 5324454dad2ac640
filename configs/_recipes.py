"""Settings that several configs share."""

from loopjax.families.loopformer.keys import PARAMETERS

# Enough training to show that a config runs.
SMOKE_RUN = {
    "data.valid_tokens": 256,
    "optimizer.warmup_steps": 2,
    "train.batch_size": 8,
    "train.steps": 4,
}
# Muon's steps suit matrices that each token multiplies in its own way. Modulation gives all tokens
# the same gates and gains, and at the blocks' rate those swing too far for a run to learn.
SLOW_MODULATION = {"optimizer.rates": tuple(f"{name}=0.1" for name in PARAMETERS)}
# For a few minutes of text on a CPU.
BRIEF_MUON = {
    "optimizer.kind": "muon",
    "optimizer.learning_rate": 8e-3,
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.5,
    "optimizer.final_share": 0.02,
    "optimizer.warmup_steps": 50,
}
