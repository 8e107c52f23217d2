"""What a model's name and a device's name may be."""

import contextlib
import json
import re
from collections.abc import Iterable

from weighthost._protocol import MAX_METADATA_BYTES
from weighthost.errors import UsageError

CPU = "cpu"

# Long enough for a hub model's name with a suffix, short enough for a table.
MAX_NAME_LENGTH = 200

# What `--dtype` converts, from and to. Narrower ones come with scales, and are left alone.
FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
}
_VERSIONED = re.compile(r"[^@]+@[0-9]+")
_BUILD = re.compile(r"(.*?)-[0-9a-f]{32}(?:-u([0-9]{1,10}))?(?:-[0-9a-f]{16})?")
_DEVICE = re.compile(r"cpu|cuda:(0|[1-9][0-9]{0,3})|GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise UsageError(f"a model's name must be a string, not {type(name).__name__}")
    return name


def check_name(name: str) -> str:
    if _VERSIONED.fullmatch(_text(name)):
        raise UsageError(f"{name!r:.80} has a version, and this takes a name without a version")
    # "@" parts a name from its version.
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and "@" not in name):
        raise UsageError(
            f"{name!r:.80} cannot be a model's name: choose one of 1 to {MAX_NAME_LENGTH} "
            "printable characters, without '@'"
        )
    return name


def split_version(text: str) -> tuple[str, int | None]:
    """The parts of NAME or NAME@VERSION."""
    name, at, version = _text(text).partition("@")
    check_name(name)
    if at and not (version.isascii() and version.isdecimal() and len(version) <= 18):
        raise UsageError(
            f"{version!r:.40} is not a version's number; write {name} alone for the current one"
        )
    return name, int(version) if at else None


def build_name(keyed: str, uid: int) -> str:
    """The name of one user's build. `keyed` is a stem, a hyphen and 32 hexadecimal digits."""
    return f"{keyed}-u{uid}"


def builder_in(name: str) -> int | None:
    """The user for whose builds this name is kept, if it is such a name."""
    found = _BUILD.fullmatch(name)
    return int(found[2]) if found and found[2] else None


def stem_of_build(name: str) -> str:
    found = _BUILD.fullmatch(name)
    return found[1] if found else name


def check_device(device: str) -> str:
    """The driver gives a MIG instance's UUID without its prefix, so both kinds become GPU-..."""
    device = re.sub(r"^MIG-(?!GPU-)", "GPU-", device)
    if not _DEVICE.fullmatch(device):
        raise UsageError(
            f"{device!r:.80} is not a device: write cpu, cuda:N, or a GPU's UUID as "
            "`nvidia-smi -L` prints it"
        )
    return device


def check_dtype(dtype: object) -> str:
    """torch's name for a dtype that weights can be converted to, from any usual spelling."""
    spelt = str(dtype).removeprefix("torch.").lower()
    name = _DTYPE_ALIASES.get(spelt, spelt)
    if name not in FLOAT_DTYPES:
        raise UsageError(f"weights cannot be made {spelt!r:.40}: write {', '.join(FLOAT_DTYPES)}")
    return name


def pack_metadata(metadata: object) -> str:
    """A publisher's metadata, as it travels and is stored."""
    try:
        return check_metadata(json.dumps({} if metadata is None else metadata, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"metadata must be a small dict of JSON's values: {error}") from None


def check_metadata(text: str) -> str:
    if len(text) > MAX_METADATA_BYTES:
        raise UsageError(f"it takes {len(text)} bytes, over the limit of {MAX_METADATA_BYTES}")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict):
            return text
    raise UsageError(f"{text!r:.40} is not a JSON object")


def is_compilers(name: str) -> bool:
    """Whether a compiler named it: a tensor that `forward` makes, or keeps as an attribute."""
    return name.rpartition(".")[2].startswith(("_tensor_constant", "lifted_tensor_"))


def bare_keys(keys: Iterable[str]) -> dict[str, str]:
    """Each key's name without the wrappers of torch.compile and DistributedDataParallel."""
    bare = {
        key: re.sub(r"(?<![^.])_orig_mod\.", "", key) if "_orig_mod" in key else key for key in keys
    }
    while bare and all(name.startswith("module.") for name in bare.values()):
        bare = {key: name.removeprefix("module.") for key, name in bare.items()}
    return bare if len(set(bare.values())) == len(bare) else {key: key for key in bare}
