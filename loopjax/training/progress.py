"""The progress bar, and the speeds that it shows."""

import sys
import time
from collections.abc import Mapping

from jax.sharding import Mesh
from tqdm.auto import tqdm

from loopjax.config.run import RunConfig
from loopjax.model.network import Batch
from loopjax.parallel import hosts
from loopjax.parallel.chips import peak_flops
from loopjax.training.example_flops import logged_flops


class ProgressBar:
    def __init__(self, config: RunConfig, mesh: Mesh, start: int) -> None:
        peak = peak_flops(mesh.devices.flat[0].device_kind)
        self.config, self.peak = config, peak and peak * mesh.size
        # A log file gets a line now and then instead of ten a second.
        interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        interval = 0.2 if interactive else 30.0
        self.bar = tqdm(
            total=config.train.steps,
            initial=start,
            unit="step",
            mininterval=interval,
            maxinterval=2 * interval,
            dynamic_ncols=True,
            **({} if hosts.is_first() else {"disable": True}),  # Otherwise TQDM_DISABLE decides.
        )
        self.rows, self.length = config.train.batch_size, 0
        self.restart_clock()

    def restart_clock(self) -> None:
        self.tokens, self.since = 0, time.perf_counter()

    def count(self, batch: Batch) -> None:
        sized = batch["weights"] if "weights" in batch else batch["inputs"]
        self.length = sized.size // len(sized)
        self.tokens += self.rows * self.length  # those of every host
        self.bar.update()

    def speeds(self, means: Mapping[str, float]) -> dict[str, float]:
        """Tokens a second since the clock was restarted and, where the peak is known, its share."""
        rate = self.tokens / (time.perf_counter() - self.since)
        speeds = {"tokens_per_second": rate}
        text = f"loss {means.get('loss', 0):.4f}, {rate:,.0f} tokens/s"
        if (model := self.config.transformer) and self.peak:
            flops = logged_flops(self.config, model, self.length, means) / self.length
            speeds["utilisation"] = rate * flops / self.peak
            text += f", {speeds['utilisation']:.0%} of peak"
        self.bar.set_postfix_str(text, refresh=False)
        return speeds
