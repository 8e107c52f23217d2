"""A model's files other than weights: its tokenizer, processor, chat template and configuration.

Everybody who may attach the model can read them, so only files with known names are taken.
"""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence

from weighthost._common import render
from weighthost._protocol.loading import MAX_SMALL_BYTES, MAX_SMALL_FILES

# Subfolders within subfolders, as in a sentence-transformers router.
DEPTH = 2

_PATTERNS = (
    "*config*.json", "modules.json", "model_index.json", "params.json",
    "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json",
    "tekken.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "dict.txt",
    "*.model", "tokenizer.model.v*", "*.spm", "*.tiktoken", "chat_template.json", "*.jinja", "*.py",
)  # fmt: skip
# The weights of sentence-transformers' small modules, such as 2_Dense.
_MODULE_WEIGHTS = re.compile(r"\d+_\w+/(model\.safetensors|pytorch_model\.bin)")
# Hidden files, a trainer's earlier saves, and exports for other runtimes.
_SKIPPED = re.compile(r"(^|/)(\.|(checkpoint-\d+|onnx|openvino|coreml|__pycache__)/)")
# A folder without one of these is no library's, and its files are not the model's.
MARKS = ("config.json", "modules.json", "model_index.json", "tokenizer_config.json")
# transformers applies the PEFT adapter that this file describes. Its weights are not hosted.
ADAPTER = "adapter_config.json"
ADAPTER_REMEDY = (
    "merge the adapter into the weights, or move its files to a folder of their own and give "
    "that to peft.PeftModel.from_pretrained; then load the model again, with its --name"
)
# What to ask for by name, where a folder cannot be listed.
USUAL = (
    *MARKS, "generation_config.json", "preprocessor_config.json", "processor_config.json",
    "scheduler_config.json", "config_sentence_transformers.json", "sentence_bert_config.json",
    "1_Pooling/config.json", "tokenizer.json", "tokenizer.model", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model",
    "sentencepiece.bpe.model", "tekken.json", "chat_template.jinja", "chat_template.json", ADAPTER,
)  # fmt: skip
# Keeps MAX_SMALL_FILES names, beside those of the shards, within a request's size.
_MAX_NAME_BYTES = 120


def choose(names: Collection[str]) -> list[str]:
    """The small files among a folder's paths, those of the top folder first."""
    if not any(mark in names for mark in MARKS):
        return []
    known = re.compile("|".join(map(fnmatch.translate, _PATTERNS)))
    found = (
        name
        for name in names
        if known.fullmatch(name.rpartition("/")[2]) or _MODULE_WEIGHTS.fullmatch(name)
        if name.count("/") <= DEPTH and not _SKIPPED.search(name)
        if name.isprintable() and len(name.encode()) <= _MAX_NAME_BYTES
    )
    return sorted(found, key=lambda name: (name.count("/"), name.endswith(".py"), name))


def within_limits(names: Sequence[str], sizes: Mapping[str, int]) -> tuple[list[str], list[str]]:
    """The first names that fit, and notes on the rest. `sizes` has the files that can be read."""
    found: list[str] = []
    room, left_out, notes = MAX_SMALL_BYTES, [], []
    for name, size in sizes.items():
        if len(found) < MAX_SMALL_FILES and size <= room:
            found.append(name)
            room -= size
        else:
            left_out.append(name)
    if left_out:
        notes.append(
            f"not hosted, since small files are limited to {MAX_SMALL_FILES} and to "
            f"{render.size(MAX_SMALL_BYTES)} in all: {render.some(left_out, 4)}"
        )
    if ADAPTER in sizes and "config.json" in sizes:
        notes.append(f"its PEFT adapter is not applied to the hosted weights; {ADAPTER_REMEDY}")
    if closed := [name for name in names if name not in sizes]:
        notes.append(f"not hosted, since you cannot read them: {render.some(closed, 4)}")
    return found, notes
