"""What the compiler is told while it traces. Importing this module imports the compiler."""

import torch

from .._host import transform_depth


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def traced_depth() -> int:
    return transform_depth()
