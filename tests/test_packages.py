"""The test packages themselves, which the other tests take on trust."""

import re
import zipfile


def built_in(path):
    """Inductor ends a wrapper's source with the command that compiled it."""
    with zipfile.ZipFile(path) as archive:
        (source,) = (name for name in archive.namelist() if name.endswith(".wrapper.cpp"))
        return re.search(
            r"// Compile cmd\n.*?(\S+)/\w+\.wrapper\.cpp", archive.read(source).decode()
        )[1]


def test_models_with_the_same_code_are_built_in_different_directories(package):
    names = ["relu", "retrained", "appended", "pickled", "blob"]
    assert len({built_in(package(name, "cpu")) for name in names}) == len(names)
