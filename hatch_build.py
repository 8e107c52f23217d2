"""Builds the gate as the package is installed. Without a C compiler the package has no gate."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

GATE = Path("client/weighthost/_gate/gate.so")


class GateHook(BuildHookInterface):
    def initialize(self, version, build_data):
        library = self.root / GATE
        compiler, flags = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS"))
        # The gate's thread must never wait for the dynamic linker, hence `-z now`.
        flags += [
            "-O2",
            "-Wall",
            "-Wextra",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            "-Wl,-z,now",
        ]
        library.unlink(missing_ok=True)
        command = [*(compiler or ["cc"]), *flags, "-o", library, library.with_suffix(".c")]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            if "-Werror" in flags:
                raise
            self.app.display_warning(f"the gate was not built, so no context can sleep: {error}")
            return
        build_data["artifacts"].append(f"/{GATE}")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
