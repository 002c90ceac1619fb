import argparse
import platform
from collections.abc import Iterator

from graphtrace import __version__
from graphtrace.errors import BuildError

HELP = "check that graphtrace can work here, without building anything"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(arguments: argparse.Namespace) -> int:
    try:
        for name, value in _checks():
            print(f"{name:12}{value}", flush=True)
    except BuildError as error:
        print(f"{'problem':12}{error}")
        return 1
    return 0


def _checks() -> Iterator[tuple[str, object]]:
    from graphtrace.runtime import hooks
    from graphtrace.runtime.native import build, loader, target

    yield "graphtrace", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    current = target.current()
    library = current.cached_library()
    yield "torch", f"{current.torch_version} in {current.torch_dir}"
    import torch

    if not torch.version.cuda:
        yield "CUDA", "none in this torch: only CPU memory is traced"
    elif library.parent.name == current.key:
        yield "CUDA", f"{torch.version.cuda}, with allocator hooks"
    else:
        yield "CUDA", "no headers, so no allocating lines: pip install triton, or set CUDA_HOME"
    if not library.exists():
        yield "compiler", build.compiler()
        yield "headers", f"{build.python_headers()[0]} and {current.torch_include()}"
        yield "extension", "not built yet: that happens on first use, or with `graphtrace build`"
        return
    yield "extension", library
    native = loader.extension()
    native.install()
    native.hook_python()
    for hook in hooks.ALL:
        state = "works" if hook.call else "is in place"
        yield "hook", f"{hook.name} {state if hooks.works(hook) else 'is missing'}: {hook.gives}"
    hooks.install()
