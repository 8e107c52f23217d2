"""Sharing the weights of a program that is not edited."""

from __future__ import annotations

import os
from collections.abc import Sequence

from weighthost._common import arguments
from weighthost._common.patches import adapt
from weighthost._run import adapters, following, launch, program
from weighthost._share.options import Options
from weighthost._sleep import sleep_when_idle
from weighthost._transport.address import StrPath
from weighthost.errors import UsageError


def install(
    *,
    follow: bool = False,
    sleep_after: float | None = None,
    mps: bool = False,
    strict: bool = False,
    private: Sequence[str] = (),
    socket: StrPath | None = None,
    label: str | None = None,
) -> None:
    """From now on, share the weights that this process and its children load.

    >>> weighthost.install()
    >>> model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to("cuda")

    This is what `weightctl run` does. What cannot be shared loads as usual, with a warning or, with
    `strict`, an error. With `follow`, a source that is hosted under a name updates to that name's
    new versions. `sleep_after` is for `sleep_when_idle`. `mps` starts or joins NVIDIA's MPS, and
    must come before CUDA starts. Tensors whose names match a shell pattern in `private` stay each
    process's own.
    """
    arguments.check(follow=follow, strict=strict)
    if not isinstance(mps, bool):
        raise UsageError(f"mps must be True or False, not {type(mps).__name__}")
    options = Options(socket, label, None, arguments.patterns("private", private), strict, follow)
    if sleep_after is not None:
        arguments.check(timeout=sleep_after)
        sleep_when_idle(sleep_after)
    inherited = {
        "follow": follow,
        "sleep_after": sleep_after and float(sleep_after),
        "strict": strict,
        "private": options.private,
        "socket": socket and os.path.abspath(socket),
    }
    launch.pass_on(inherited, with_mps=mps)
    running = program.start(options)
    for adapter in adapters.ADAPTERS + following.ADAPTERS if follow else adapters.ADAPTERS:
        adapt(adapter, lambda: running.options.attempt("its model"))
