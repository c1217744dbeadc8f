"""Chooses the instruction set."""

import logging

from tierline.backends.native import _kernels
from tierline.errors import InputError

logger = logging.getLogger(__name__)


def choose_target(wanted: str) -> str:
    """The fastest target that gives the scalar one's bits on a small input, or the one named."""
    supported = _kernels.supported_targets()
    if wanted != "auto" and wanted not in supported:
        raise InputError(
            f"kernel_target is {wanted}, but this processor runs only {', '.join(supported)}"
        )
    for target in supported if wanted == "auto" else [wanted]:
        if _kernels.matches_scalar(target):
            return target
        logger.warning("The %s kernels differ from the scalar ones here; passing them over", target)
    return "scalar"
