import argparse

HELP = "compile the extension now, into the cache (GRAPHTRACE_CACHE)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(arguments: argparse.Namespace) -> int:
    from graphtrace.runtime.native import build, loader, target

    library = build.ensure_built(target.current())
    loader.extension()
    print(library)
    return 0
