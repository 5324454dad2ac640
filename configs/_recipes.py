"""Settings that several configs share."""

# Enough training to show that a config runs.
SMOKE_RUN = {
    "data.valid_tokens": 256,
    "optimizer.warmup_steps": 2,
    "train.batch_size": 8,
    "train.steps": 4,
}
# For a few minutes of text on a CPU.
BRIEF_MUON = {
    "optimizer.kind": "muon",
    "optimizer.learning_rate": 8e-3,
    "optimizer.schedule": "wsd",
    "optimizer.decay_share": 0.5,
    "optimizer.final_share": 0.02,
    "optimizer.warmup_steps": 50,
}
