"""Ships the C++ sources inside the package.

pip's isolated build cannot see the user's torch, and the extension must match that very torch,
so it is compiled on first use instead (graphtrace/runtime/native/build.py).
"""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithSources(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            source = Path(self.build_lib, "graphtrace", "runtime", "native", "source")
            shutil.rmtree(source, ignore_errors=True)
            shutil.copytree("csrc", source / "csrc", ignore=shutil.ignore_patterns("__pycache__"))
            shutil.copy("CMakeLists.txt", source)


setup(cmdclass={"build_py": BuildWithSources})
