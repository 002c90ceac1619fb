"""%load_ext graphtrace"""

from typing import Any

import graphtrace


def load_ipython_extension(shell: Any) -> None:
    """Starts tracing, so that later cells' tensors have lines, and adds the %%graphtrace magic."""
    from IPython.display import display

    def magic(line: str, cell: str | None = None) -> None:
        """%graphtrace shows what holds memory now. %%graphtrace runs a cell and shows what it kept.

        After %%graphtrace, `leaks` makes the cell find_leaks' step, and `profile` profile's.
        """
        if cell is None:
            display(graphtrace.snapshot())
            return
        source = shell.transform_cell(cell)
        code = shell.compile(source, shell.compile.cache(source, raw_code=cell), "exec")

        def step() -> None:
            exec(code, shell.user_global_ns, shell.user_ns)

        match line.strip():
            case "":
                before = graphtrace.snapshot()
                step()
                display(graphtrace.snapshot().diff(before))
            case "leaks":
                display(graphtrace.find_leaks(step))
            case "profile":
                display(graphtrace.profile(step))
            case other:
                from IPython.core.error import UsageError

                raise UsageError(f"%%graphtrace takes 'leaks', 'profile' or nothing, not {other!r}")

    graphtrace.start()
    shell.register_magic_function(magic, "line_cell", "graphtrace")
