import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.analysis.diagnosis.expert_use import expert_sums


def test_experts_are_counted_as_sets():
    chosen = np.array([[[0, 1], [2, 3]], [[1, 0], [3, 0]], [[2, 3], [2, 3]]])
    np.testing.assert_array_equal(expert_sums(chosen, 4), [[4, 5, 7], [2, 0.5, 1.5]])


@pytest.mark.slow
@pytest.mark.longest
def test_a_diagnosis_says_how_many_experts_a_token_meets(tmp_path):
    sizes = {"vocab_size": 11, "context": 8, "width": 16, "heads": 2, "blocks": 2, "loops": 3}
    config = loopjax.ModelConfig(**sizes, experts=6, loop_routers=True, prelude=1)
    model = loopjax.LoopedTransformer(config, nnx.Rngs(0))
    tokens = np.random.default_rng(0).integers(0, 11, (4, 9))
    results = loopjax.diagnose(model, tokens.tolist(), tmp_path)
    chosen = np.moveaxis(model(tokens[:, :-1], capture="experts").captured["experts"], 0, -1)
    met = np.mean([len(set(each)) for each in chosen.reshape(-1, 6).tolist()])
    assert met > 2
    assert results.where(condition="experts", metric="experts_met", loop=3).values() == [
        pytest.approx(met)
    ]
    assert f"meets {met:.1f} of" in (tmp_path / "report.html").read_text()
