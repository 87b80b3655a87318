"""Being a batch normalisation to torch's tools, which know one by its base class alone."""

from typing import TYPE_CHECKING, Any

import torch

from ..manifolds._inputs import HALF

if TYPE_CHECKING:
    _Base = torch.nn.Module
else:
    _Base = torch.nn.BatchNorm1d.__base__  # It has no public name.


class BatchNorm(_Base):
    """Tools may reset, freeze or drop its statistics, but not put a layer of torch's for it."""

    _version = 1  # Of its `state_dict`, which is not that of torch's layers.
    running_mean: torch.Tensor | None

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # The running mean stays in single precision, since half would round its updates away.
        before = self.running_mean
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        after = self.running_mean
        if before is not None and after is not None and after.dtype in HALF:
            self.running_mean = (after if before.is_meta else before).to(
                after.device, torch.float32
            )
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "running_var":  # There is none, but Lightning's SWA resets one in every layer.
            return torch.empty(0)
        if name == "num_features":  # A conversion reads this first.
            raise AttributeError(
                f"{type(self).__name__} has no num_features: it normalises whole matrices, so no "
                "SyncBatchNorm can take its place. Give convert_sync_batchnorm only the other "
                "parts of the model, and leave out Lightning's sync_batchnorm=True."
            )
        return super().__getattr__(name)
