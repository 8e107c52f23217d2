"""Every error that the library raises. `code` is the error's name on the wire."""

from typing import ClassVar


class WeightHostError(Exception):
    """The root of every error that the library raises."""

    code: ClassVar[str] = "failed"


class DaemonUnavailableError(WeightHostError, ConnectionError):
    """No daemon is listening, or it stopped before it had answered."""

    code = "unavailable"


class AccessDeniedError(WeightHostError, PermissionError):
    """This user may not reach the daemon, or lacks the right to the request."""

    code = "access_denied"


class WaitTimeoutError(WeightHostError, TimeoutError):
    """The daemon or the model did not appear within the timeout."""

    code = "timeout"


class ModelNotFoundError(WeightHostError, LookupError):
    """The catalog has no such model, or the package has no such `model_name`.

    `lost` is true if the name has a current version, whose weights the daemon has lost.
    """

    code = "not_found"

    def __init__(self, *args: object, lost: bool = False) -> None:
        super().__init__(*args)
        self.lost = lost


class ModelInUseError(WeightHostError):
    """The model has clients, so it is unloaded only by force."""

    code = "in_use"


class NameConflictError(WeightHostError):
    """The name already stands for something else."""

    code = "name_conflict"


class SourceError(WeightHostError):
    """The file is missing, damaged, or not something that can be loaded."""

    code = "bad_source"


class IncompatibleError(WeightHostError):
    """The model is sound, but is meant for another device, GPU, processor or torch."""

    code = "incompatible"


class MismatchError(WeightHostError):
    """The weights do not fit the module or the package: some are missing, extra or different."""

    code = "mismatch"


class OutOfMemoryError(WeightHostError):
    """The device, or its budget, has too little room for the model."""

    code = "out_of_memory"


class LimitError(WeightHostError):
    """The daemon has as many clients, or this user as many leases, as it allows."""

    code = "limit"


class DeviceError(WeightHostError):
    """The CUDA driver is missing or refused a call."""

    code = "device"


class ProtocolError(WeightHostError):
    """A message was malformed, or the two sides share no protocol version."""

    code = "protocol"


class UsageError(WeightHostError, ValueError):
    """An argument is wrong, or a model was used after `close()` or across a fork."""

    code = "usage"


class UpdateWarning(UserWarning):
    """A follower could not move to a new version, or CUDA graphs must be captured again."""
