"""Which of a folder's files hold the weights: rules on their names, with no I/O."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import PurePath, PurePosixPath

from weighthost._common import render
from weighthost._protocol import MAX_FILES, MAX_HEADER_BYTES
from weighthost._protocol.names import MAX_NAME_LENGTH
from weighthost.errors import SourceError

# In the order in which transformers and diffusers prefer them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
# torch.distributed.checkpoint's index, and the ending of its data files.
DISTRIBUTED_INDEX, DISTRIBUTED_DATA = ".metadata", ".distcp"

# The index of a diffusers pipeline, whose components are subfolders.
PIPELINE_INDEX = "model_index.json"

# One of WEIGHTS, perhaps with a variant. An older diffusers put the variant before "index".
_STANDARD = re.compile(
    r"(?:model|pytorch_model|diffusion_pytorch_model)"
    r"(?:(?:\.([^/]+))?\.(?:safetensors|bin)|\.(?:safetensors|bin)(?:\.(.+))?\.index(?:\.(.+))?\.json)"
)
# In the order of preference, for a folder that has none of WEIGHTS.
_ENDINGS = (r"index(\.[^.]+)?\.json", "safetensors", "pt2", "pt", "pth", "bin", "ckpt")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.\w+")
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.")
_RANK = re.compile(r"(consolidated\.|mp_rank_)(\d+)(\.pth|_model_states\.pt)")
# From HuggingFaceStorageWriter(save_distributed=True). The files state neither the number of ranks
# nor the tensors' whole shapes, so a set that lacks its last ranks would pass for a whole model.
_UNCONSOLIDATED = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
ONE_RANK = (
    "holds one rank's part of a distributed checkpoint; save with HuggingFaceStorageWriter("
    "save_distributed=True, enable_consolidation=True), or merge the ranks' files with "
    "torch.distributed.checkpoint._consolidate_hf_safetensors.consolidate_safetensors_files"
)

# A subfolder this large holds data, not a part of a model, and would take long to search.
DATA_SET_ENTRIES = 1000


def with_variant(variant: str | None) -> list[str]:
    """WEIGHTS, as the libraries spell them for this variant."""
    if not variant:
        return [*WEIGHTS]
    names = [f"{stem}.{variant}.{end}" for stem, _, end in (n.rpartition(".") for n in WEIGHTS)]
    return names + [n.replace(".index", f".{variant}.index") for n in WEIGHTS if ".index" in n]


def choose(
    shown: str, names: Collection[str], stated: str | None, variant: str | None
) -> tuple[str, tuple[str, ...]]:
    """The main file among `names`, and a note on the other files that could have been meant.

    `stated` is the file that the folder's config.json names, if any.
    """
    variants = sorted(filter(None, {_variant_of(name) for name in names}))
    if stated and variant:
        raise refusal(f"the config.json of {shown} fixes the weights' file; leave --variant out")
    if stated:
        return stated, ()
    # A name such as model.bin is no library's, but it must still win over a variant.
    alike = sorted(n for n in names if is_standard(n) and _variant_of(n) == (variant or None))
    alike = alike if variants else []
    if main := next((n for n in (*with_variant(variant), *alike) if n in names), None):
        others = [each for each in variants if each != variant]
        # A save of another size leaves the earlier one. A .bin beside safetensors is only a copy.
        twins = (n for n in with_variant(variant) if (".bin" in n) == (".bin" in main))
        notes = _also_holds([n for n in twins if n in names and n != main])
        if others and not variant:
            notes += (f"it also has the variant {render.some(others)}; --variant takes one",)
        return main, notes
    if variant:
        remedy = f"it has {render.some(variants)}" if variants else "leave --variant out"
        raise refusal(f"{shown} has no variant {variant!r}; {remedy}")
    if len(variants) > 1:
        raise refusal(f"{shown} has only the variants {render.some(variants)}; add --variant")
    return _any_weights(shown, names)


def _also_holds(others: list[str]) -> tuple[str, ...]:
    note = f"it also holds {render.some(others, 4)}; name a file to load that instead"
    return (note,) if others else ()


def is_pipeline(names: Collection[str]) -> bool:
    return PIPELINE_INDEX in names and not any(map(is_standard, names))


def named_components(shown: str, index: bytes) -> list[str]:
    try:
        return [name for name, of in json.loads(index).items() if isinstance(of, list) and any(of)]
    except (ValueError, AttributeError, RecursionError) as error:
        why = f"cannot read the {PIPELINE_INDEX} of {shown} ({error})"
        raise refusal(f"{why}; copy it again") from None


def components(
    shown: str, names: Collection[str], named: Collection[str], variant: str | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The components' main files, and notes on the other weights.

    As in diffusers, a component that lacks the variant gives its default weights.
    """
    found, below = {}, _subfolders_with_weights(names)
    noted: dict[str, list[str]] = {}
    for folder in sorted({*named} & {*below}):
        inner = [n.removeprefix(f"{folder}/") for n in names if n.startswith(f"{folder}/")]
        has = any(name in inner for name in with_variant(variant))
        found[folder], own = choose(f"{shown}/{folder}", inner, None, variant if has else None)
        for note in own:
            noted.setdefault(note, []).append(folder)
    if not found:
        raise refusal(f"no component of the pipeline {shown} has weights; copy it again")
    if variant and variant not in map(_variant_of, found.values()):
        raise refusal(f"no component of {shown} has the variant {variant!r}; check its name")
    notes = [f"{render.some(where)}: {note}" for note, where in noted.items()]
    if others := [each for each in below if each not in found and "/" not in each]:
        notes.append(f"it also has weights in {render.some(others)}; --subfolder takes one")
    return tuple(f"{folder}/{main}" for folder, main in found.items()), tuple(notes)


def _any_weights(shown: str, names: Collection[str]) -> tuple[str, tuple[str, ...]]:
    top = [name for name in names if "/" not in name]
    if any(name.endswith(DISTRIBUTED_DATA) for name in top) and not any(map(_ending, top)):
        if DISTRIBUTED_INDEX not in top:
            raise refusal(
                f"{shown} is a distributed checkpoint without its hidden file {DISTRIBUTED_INDEX}; "
                "let the save finish, or copy the whole folder"
            )
        return DISTRIBUTED_INDEX, ()
    candidates = sorted(filter(_ending, top))
    for ending in _ENDINGS:
        found = [name for name in candidates if _ending(name) == ending]
        if not found:
            continue
        if all(_SHARD.search(name) and not _UNCONSOLIDATED.fullmatch(name) for name in found):
            raise refusal(f"{shown} has the shard {found[0]} but no index; copy it again")
        check_whole(f"{shown}/{found[0]}", found[0], top)
        if len(found) > 1:
            raise refusal(f"{shown} holds {render.some(found, 4)}; name the one to load")
        others = [name for name in candidates if name != found[0] and not _SHARD.search(name)]
        return found[0], _also_holds(others)
    if below := _subfolders_with_weights(names):
        raise refusal(
            f"{shown} holds no weights of its own, but has some in {render.some(below)}; take one "
            "with --subfolder"
        )
    raise refusal(f"{shown} holds no weights: no {WEIGHTS[0]} and no other checkpoint")


def _ending(name: str) -> str | None:
    """Which of _ENDINGS a file of weights has. macOS leaves a hidden `._NAME` beside each file."""
    if "/" in name or name.startswith(".") or _TRAINING_STATE.fullmatch(name):
        return None
    return next((each for each in _ENDINGS if re.search(rf"\.{each}$", name.lower())), None)


def _subfolders_with_weights(names: Collection[str]) -> list[str]:
    split = (name.rpartition("/") for name in names)
    return sorted({at for at, _, name in split if at and is_weights(name)})


def is_weights(name: str) -> bool:
    return bool(_ending(name)) or name == DISTRIBUTED_INDEX


def is_standard(name: str) -> bool:
    return bool(_STANDARD.fullmatch(name)) and not _SHARD.search(name)


def is_rank(name: str) -> bool:
    return bool(_RANK.fullmatch(name))


def second_rank(name: str) -> str:
    """The file to ask for, where a rank's folder cannot be listed."""
    return _RANK.sub(lambda match: f"{match[1]}{1:0{len(match[2])}}{match[3]}", name)


def _variant_of(name: str) -> str | None:
    match = None if _SHARD.search(name) else _STANDARD.fullmatch(name)
    return next(filter(None, match.groups()), None) if match else None


def _setting(config: bytes, key: str) -> object:
    """None for a damaged config.json too, which the loader reports."""
    try:
        return json.loads(config)[key]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def is_transformers(config: bytes) -> bool:
    return bool(_setting(config, "model_type"))


def named_in(shown: str, config: bytes) -> str | None:
    """The weights' file that a folder's config.json names."""
    name = _setting(config, "transformers_weights")
    if name is None or (isinstance(name, str) and is_inside(name)):
        return name
    raise refusal(f"{shown}/config.json names the weights {name!r:.200}, outside its own folder")


def is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and name.isprintable()


def check_whole(shown: str, name: str, beside: Collection[str]) -> None:
    if _UNCONSOLIDATED.fullmatch(name):
        raise refusal(f"{shown} {ONE_RANK}")
    if _SHARD.search(name):
        raise refusal(f"{shown} is one shard of several; load its folder, or its index")
    if (rank := _RANK.fullmatch(name)) and (int(rank[2]) or sum(map(is_rank, beside)) > 1):
        raise refusal(
            f"{shown} holds one rank's part of each tensor; merge the ranks' files with the tool "
            "of the framework that wrote them"
        )


def no_such_subfolder(shown: str, subfolder: str, names: Collection[str]) -> SourceError:
    below = _subfolders_with_weights(names)
    remedy = f"there are weights in {render.some(below)}" if below else "check the name"
    return refusal(f"{shown} has no {subfolder!r}; {remedy}")


def refusal(text: str) -> SourceError:
    return SourceError(render.plain(text))


def shards(start_of: Callable[[int], bytes], shown: str) -> list[str]:
    """The files that an index names. For any other file, none. `start_of` reads so many bytes."""
    start = start_of(64)
    if b"\0" in start or not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return []
    text = start_of(MAX_HEADER_BYTES)
    try:
        names = {*json.loads(text)["weight_map"].values()}
        outside = [name for name in names if not is_inside(name)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []  # The loader says what is wrong with the index.
    if outside:
        raise refusal(f"{shown} names the shard {outside[0]!r}, outside its own folder")
    return _within_limit(shown, names)


def distributed_data(shown: str, names: Collection[str]) -> list[str]:
    data = (name for name in names if name.endswith(DISTRIBUTED_DATA) and "/" not in name)
    if not (found := [name for name in data if not name.startswith(".")]):
        raise refusal(
            f"no {DISTRIBUTED_DATA} files of the distributed checkpoint {shown} can be found; "
            "download the folder whole, or load it from a place that you may list"
        )
    return _within_limit(shown, found)


def _within_limit(shown: str, names: Collection[str]) -> list[str]:
    if len(names) > MAX_FILES:
        raise refusal(f"{shown} has {len(names)} shards, over the limit of {MAX_FILES}")
    return sorted(names)


def default_name(path: PurePath, *, is_folder: bool) -> str:
    name = path.name
    if name == DISTRIBUTED_INDEX:
        name = path.parent.name
    elif not is_folder:
        name = re.sub(r"\.\w+\.index$", "", path.stem)
    elif path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
        # The hub's cache has models--ORG--NAME/snapshots/COMMIT.
        name = path.parent.parent.name.split("--", 2)[-1]
    return render.plain(name)[:MAX_NAME_LENGTH].replace("@", "-")
