"""A released path. The code is in `loopjax.studies.baselines`."""

from loopjax.studies.baselines import ONE_LOOP, same_flops, same_parameters

__all__ = ["ONE_LOOP", "same_flops", "same_parameters"]
