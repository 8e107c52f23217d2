"""One copy of a model's weights per device, for any number of processes.

>>> with weighthost.attach("resnet") as model:
...     logits = model(images)

Importing this package imports no torch and starts no CUDA, so it is safe before a fork.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from weighthost._client import Client
from weighthost._common import fd_table
from weighthost._protocol.reports import (
    ClientInfo,
    DaemonStatus,
    DeviceInfo,
    ModelDetails,
    ModelInfo,
    RunnerInfo,
    Unshared,
    VersionInfo,
)
from weighthost._version import __version__
from weighthost.errors import (
    AccessDeniedError,
    DaemonUnavailableError,
    DeviceError,
    IncompatibleError,
    LimitError,
    MismatchError,
    ModelInUseError,
    ModelNotFoundError,
    NameConflictError,
    OutOfMemoryError,
    ProtocolError,
    SourceError,
    UpdateWarning,
    UsageError,
    WaitTimeoutError,
    WeightHostError,
)

if TYPE_CHECKING:
    from weighthost._eager.empty import empty_parameters
    from weighthost._model.attach import attach, load_package
    from weighthost._model.model import Model
    from weighthost._publish import publish
    from weighthost._run.install import install
    from weighthost._share.content import share
    from weighthost._sleep import sleep, sleep_when_idle, wake
    from weighthost._weights.devices import shrink_context
    from weighthost.integrations._huggingface.pretrained import from_pretrained

# The module of each name that is imported on first use.
_MODULES = {
    "Model": "weighthost._model.model",
    "attach": "weighthost._model.attach",
    "empty_parameters": "weighthost._eager.empty",
    "from_pretrained": "weighthost.integrations._huggingface.pretrained",
    "install": "weighthost._run.install",
    "load_package": "weighthost._model.attach",
    "publish": "weighthost._publish",
    "share": "weighthost._share.content",
    "shrink_context": "weighthost._weights.devices",
    "sleep": "weighthost._sleep",
    "sleep_when_idle": "weighthost._sleep",
    "wake": "weighthost._sleep",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})


# A program's first attach must not wait for imports. The daemon and weightctl attach nothing.
if not (
    "weightctl" in sys.modules or "weighthostd" in sys.modules or "weighthost._cli" in sys.orig_argv
):
    importlib.import_module(_MODULES["attach"])

fd_table.finish_growing()

__all__ = [
    "AccessDeniedError",
    "Client",
    "ClientInfo",
    "DaemonStatus",
    "DaemonUnavailableError",
    "DeviceError",
    "DeviceInfo",
    "IncompatibleError",
    "LimitError",
    "MismatchError",
    "Model",
    "ModelDetails",
    "ModelInUseError",
    "ModelInfo",
    "ModelNotFoundError",
    "NameConflictError",
    "OutOfMemoryError",
    "ProtocolError",
    "RunnerInfo",
    "SourceError",
    "Unshared",
    "UpdateWarning",
    "UsageError",
    "VersionInfo",
    "WaitTimeoutError",
    "WeightHostError",
    "__version__",
    "attach",
    "empty_parameters",
    "from_pretrained",
    "install",
    "load_package",
    "publish",
    "share",
    "shrink_context",
    "sleep",
    "sleep_when_idle",
    "wake",
]
