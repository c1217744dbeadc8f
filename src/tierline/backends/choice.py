"""Chooses the backend. PyTorch is imported only where it may be used."""

import importlib.util
import logging
from collections.abc import Callable
from typing import TypeAlias

from tierline import machine
from tierline.backends.interface import RankBackend
from tierline.backends.native.backend import NativeBackend
from tierline.cluster.mesh import Mesh
from tierline.config.settings import Settings
from tierline.errors import InputError
from tierline.model.layout import Layout
from tierline.model.program import Program
from tierline.weights.source import WeightSource

logger = logging.getLogger(__name__)

_INSTALL = "run `pip install '.[torch]'` in Tierline's folder, which installs tierline[torch]"

Factory: TypeAlias = Callable[[Program, WeightSource, Settings, Layout, Mesh | None], RankBackend]


def _has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def pytorch_sees_a_gpu() -> bool:
    if not (machine.has_cuda_driver() and _has_pytorch()):
        return False
    import torch

    return torch.cuda.is_available()


def choose_backend(wanted: str) -> str:
    if wanted == "pytorch" and not _has_pytorch():
        raise InputError(f"the pytorch backend needs PyTorch; {_INSTALL}, or use --backend native")
    if wanted != "auto":
        return wanted
    if pytorch_sees_a_gpu():
        return "pytorch"
    if machine.visible_gpus():
        cure = "this PyTorch cannot use it" if _has_pytorch() else f"to use it, {_INSTALL}"
        logger.info("The native backend runs on the CPU, though this host has a GPU; %s", cure)
    return "native"


def backend_factory(name: str) -> Factory:
    if choose_backend(name) == "native":
        return NativeBackend
    from tierline.backends.pytorch.backend import TorchBackend

    return TorchBackend
