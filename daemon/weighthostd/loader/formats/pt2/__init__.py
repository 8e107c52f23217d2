"""PyTorch's .pt2 archives: AOTInductor packages, and programs from `torch.export.save`.

`exported` reads a program, whose archive lists its tensors. A package has no such list: `archive`
finds each compiled model's files, `table` reads its constants from the wrapper's source, and
`library` finds their bytes in the shared library. `writes` follows each constant through that
source, to learn which must stay private. `package` puts these together, and chooses the route by
which a client gives the model its shared constants. `external_weights` fits a checkpoint to a
package that has none.
"""

from weighthost.errors import SourceError, UsageError
from weighthostd.loader.contents import Contents
from weighthostd.loader.formats.pt2 import exported, package
from weighthostd.loader.formats.pt2.archive import read_members
from weighthostd.loader.formats.pt2.external_weights import ExternalWeights
from weighthostd.loader.formats.zips import Archive

__all__ = ["ExternalWeights", "read"]


def read(archive: Archive, external: ExternalWeights | None) -> Contents:
    if models := read_members(archive):
        return package.read(archive, models, external)
    if not (names := exported.model_names(archive)):
        raise SourceError(
            "the archive holds no compiled model, exported program or checkpoint; make one with "
            "torch._inductor.aoti_compile_and_package, torch.export.save or torch.save"
        )
    if external is not None:
        raise UsageError("an exported program has its own weights; leave --weights out")
    return exported.read(archive, names)
