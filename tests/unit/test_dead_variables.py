"""No deletion that the analysis offers may change what a program does."""

import contextlib
import io
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphtrace.source.edits import ClearSooner, Drop, Gap, NoGrad, Rewrite
from graphtrace.source.patch import edited, unified_diff
from graphtrace.source.program import File

NAMES = "abcd"


class Writer:
    """Writes a small program that ends, and prints much of what it computes."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def name(self):
        return self.random.choice(NAMES)

    def value(self):
        a, b = self.name(), self.name()
        fresh = ["tick()"] * 6
        return self.random.choice(
            [*fresh, f"{a} + 1", f"{a} if tick() % 2 else {b}", f"sum({a} + n for n in (1, 2))",
             f"[{a} for {b} in (1, 2)][0]", f"(\n{a} + tick()\n)"]
        )  # fmt: skip

    def block(self, depth, in_loop, in_function):
        count = self.random.randint(1, 4)
        return [line for _ in range(count) for line in self.statement(depth, in_loop, in_function)]

    def statement(self, depth, in_loop, in_function):
        a, b, value = self.name(), self.name(), self.value()
        simple = [f"{a} = {value}"] * 6 + [f"print({a})"] * 2 + ["tick()", f"{a} += 1"]
        simple += [f"{a}, {b} = {b}, tick()", f"{a} = tick(); print({b})", "fail()"]
        simple += [f"later.append(lambda: {a})", f"print(({a} := tick()))", f"del {a}; {a} = 0"]
        simple += [f"lazy.append({a} for _ in (1,))"]
        simple += ["if tick() % 3 == 0: break", "if tick() % 3 == 0: continue"] * in_loop
        simple += [f"if tick() % 5 == 0: return {a}", f"yield {a}"] * in_function
        if not depth or self.random.random() < 0.65:
            return [self.random.choice(simple)]

        def inner(is_loop=in_loop, is_function=in_function):
            return ["    " + line for line in self.block(depth - 1, is_loop, is_function)]

        self.count += 1
        f, sharing = f"f{self.count}", "nonlocal" if in_function else "global"
        others = ", ".join(f"{n}=1" for n in NAMES if n != a)
        return self.random.choice(
            [
                lambda: [f"for {self.random.choice([a, '_'])} in range(3):", *inner(True)],
                lambda: ["for _ in range(2):", *inner(True), "else:", *inner()],
                lambda: ["while tick() % 4:", *inner(True)],
                lambda: ["if tick() % 2:", *inner(), f"elif {a} % 2:", *inner(), "else:", *inner()],
                lambda: ["try:", *inner(), "except KeyError:", *inner()],
                lambda: ["try:", *inner(), "finally:", f"    print({a})"],
                lambda: ["with suppress(KeyError):", *inner()],
                lambda: ["match tick() % 3:", "  case 0:", *inner(), "  case 1:", *inner()],
                lambda: [f"def {f}({a}, {others}):", *inner(False, True), f"use({f}({b}))"],
                lambda: [
                    f"def {f}({others}):",
                    f"    {sharing} {a}",
                    *inner(False, True),
                    f"use({f}())",
                ],
            ]
        )()

    def program(self):
        body = [line for _ in range(3) for line in self.block(3, False, False)]
        source = "\n".join([f"{' = '.join(NAMES)} = 1", *body, ""])
        try:
            return compile(source, "program", "exec") and source
        except SyntaxError:  # nonlocal, inside a function that made the name global
            return self.program()


def run(source, trace=None):
    rolls, later, lazy = random.Random(0), [], []

    def fail():
        if rolls.random() < 0.3:
            raise KeyError

    def use(result):
        print(list(result) if hasattr(result, "send") else result)

    names = {"tick": lambda: rolls.randrange(1000), "fail": fail, "use": use, "later": later}
    names |= {"lazy": lazy, "suppress": contextlib.suppress}
    code, before = compile(source, "program", "exec"), sys.gettrace()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        sys.settrace(trace)
        try:
            exec(code, names)
        except KeyError:
            print("failed")
        finally:
            sys.settrace(before)
        print([each() for each in later], [list(each) for each in lazy])
    return printed.getvalue()


def drops_offered(source):
    file, found = File("program", source), set()

    def trace(frame, event, _):
        if frame.f_code.co_filename == "program":
            found.update(file.dead.at(frame.f_code.co_name, frame.f_lineno or 0, True))
            return trace

    return run(source, trace), found


@given(st.integers(0, 2**32))
def test_no_patch_changes_a_result_or_raises(seed):
    source = Writer(seed).program()
    output, drops = drops_offered(source)
    some = random.Random(seed).sample(sorted(drops, key=repr), len(drops) // 2)
    for chosen in (list(drops), some):
        assert run(edited(source.encode(), chosen).decode()) == output


def test_the_generated_programs_have_dead_variables():
    assert sum(len(drops_offered(Writer(seed).program())[1]) for seed in range(20)) > 40


@pytest.mark.parametrize(
    "reader",
    [
        "print(locals())",
        "def show(): return globals()['x']",
        "class A:\n    def f(self): return x",
        "frame.query('a > @x')",
        "graph = torch.cuda.CUDAGraph()",
        "address = x.data_ptr()",
    ],
)
def test_what_may_be_read_unseen_is_never_dead(reader):
    source = "x = load()\nwork()\n"
    assert [each.name for each in File("f", source).dead.at("<module>", 2, True)] == ["x"]
    assert File("f", source + reader).dead.at("<module>", 2, True) == []
    assert File("f", source).dead.at("<module>", 2, owns_globals=False) == []


@pytest.mark.parametrize(
    ("between", "is_moved"),
    [
        ("log(loss)", True),
        ("log(weight.grad)", False),
        ("if skip: continue", False),
        ("optimizer = other", False),
        ("report()", False),
    ],
)
def test_zero_grad_moves_only_past_what_leaves_gradients_alone(between, is_moved):
    source = f"for x in data:\n  loss = f(x)\n  {between}\n  optimizer.zero_grad()\n"
    file = File("f", source + "def report(): print(weight.grad)")
    assert bool(file.autograd.clearing_after("<module>", 2)) == is_moved


def test_a_patch_keeps_line_ends_comments_and_spelling(tmp_path):
    import subprocess

    before = (
        "\ufeffimport torch\r\nfor x in data:  # é\r\n\ty = f( x )\r\n\t# clear\r\n"
        '\topt.zero_grad()  # now\r\n\tlog["a"].append(g( y, "b" ))  # keep\r\nscore = h()'
    )
    after = (
        "\ufeffimport torch\r\nfor x in data:  # é\r\n\t# clear\r\n\topt.zero_grad()  # now\r\n"
        '\ty = f( x )\r\n\tdel x\r\n\tlog["a"].append(g( y, "b" ).detach())  # keep\r\n'
        "with torch.no_grad():\r\n\tscore = h()"
    )
    path = tmp_path / "my código" / "train.py"
    path.parent.mkdir()
    path.write_bytes(before.encode())
    edits = [
        ClearSooner(str(path), Gap(3, False), 5, ("opt",)),
        Drop(str(path), Gap(3, True), "x", True),
        Rewrite(str(path), 6, "log['a'].append(g(y, 'b').detach())"),
        NoGrad(str(path), 7, 7),
    ]
    patch = unified_diff(edits, tmp_path)
    assert path.read_bytes() == before.encode()
    subprocess.run(["patch", "--binary", "-sp1"], input=patch.encode(), cwd=tmp_path, check=True)
    assert path.read_bytes() == after.encode()
