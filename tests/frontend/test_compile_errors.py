"""Whatever a kernel cannot do is a CompileError of a few lines: the place, the cause and a fix."""

import math
import pickle
import re
import textwrap

import pytest

import gompute_py as g
from gompute_py.ir import builder

HEADER = """\
import math, random, statistics
import numpy as np
import gompute_py as g
ITEMS, TABLE = [1, 2], np.ones(3)
def even(n): return n == 0 or odd(n - 1)
def odd(n): return n in {1, n + 2}
def kernel(x: g.f32, n: g.u8, flag: g.bool_):
"""

# The body, with the faulty line marked, and what the message must say.
CASES = {
    "list of varying length": ("y = [x] * n  #!\nreturn y[0]", "repeated only a constant number"),
    "global list changed": ("ITEMS[0] = n  #!\nreturn x", "cannot change an object from outside"),
    "global array changed": ("TABLE[n] = x  #!\nreturn x", "cannot change an object from outside"),
    "dict with a varying key": ("return {n: x}[n]  #!", "key must be a constant"),
    "set": ("return len({x, n})  #!", "a set is not available"),
    "string": ("return 'x'  #!", "needs a number, and got the string 'x'"),
    "string arithmetic": ("return x + 'x'  #!", r"\+ needs a number, and got the string 'x'"),
    "f-string": ("return len(f'{x}')  #!", "a string with a computed number in it"),
    "print": ("print(x)  #!\nreturn x", "print is not available.*reference"),
    "raise": ("if x < 0:\n    raise x  #!\nreturn x", "'raise' needs an exception, and got f32"),
    "try": ("try:\n    return math.log(x)  #!\nexcept ValueError:\n    return 0", "may raise ValueError"),
    "with": ("with ITEMS:  #!\n    return x", "'with' takes only np.errstate"),
    "import": ("import missing_module  #!\nreturn x", "No module named 'missing_module'"),
    "global": ("global ITEMS\nITEMS = x  #!\nreturn x", "cannot assign to a global"),
    "item assignment": ("t = (x, x)\nt[0] = 1  #!\nreturn x", "cannot change an item"),
    "unknown function": ("return np.sort(x)  #!", r"np\.sort is not available.*Call it before the kernel"),
    "unknown ufunc": ("return np.vecdot(x, x)  #!", r"np\.vecdot is not available"),
    "array result": ("return np.ones(3)  #!", "needs a number, and got an array"),
    "library function": ("return statistics.mean((x, x))  #!", r"statistics\.mean is not available"),
    "random": ("return random.random()  #!", r"Random\.random is not available.*g\.Random"),
    "NumPy's random": ("return np.random.rand()  #!", r"np\.random\.rand is not available.*g\.Random"),
    "NumPy's subpackage": ("return np.linalg.det(x)  #!", r"np\.linalg\.det is not available"),
    "unknown name": ("return x * missing  #!", "'missing' is not defined"),
    "unknown attribute": ("return math.sine(x)  #!", "math has no attribute 'sine'"),
    "scalar attribute": ("return x.length  #!", "f32 has no 'length'"),
    "not callable": ("return x(1)  #!", "f32 cannot be called"),
    "wrong arguments": ("return math.sqrt(x, x)  #!", r"math\.sqrt\(\): too many"),
    "wrong helper arguments": ("return even()  #!", r"even\(\): missing a required argument: 'n'"),
    "one branch only": ("if flag:\n    y = x\nreturn y + 1  #!", "'y' may be unassigned"),
    "loop that may not run": ("for i in range(n):\n    pass\nreturn i  #!", "'i' may be unassigned"),
    "set late in a loop": (
        "for i in range(3):\n    x += y  #!\n    y = 1\nreturn x",
        "'y' may be unassigned",
    ),
    "set sometimes in a loop": (
        "for i in range(3):\n    if flag:\n        y = 1\nreturn y  #!",
        "'y' may be un",
    ),
    "deleted": ("y = x\ndel y\nreturn y  #!", "'y' may be unassigned"),
    "tuple or number": (
        "y = (x, x) if flag else x  #!\nreturn y[0]",
        r"a tuple \(f32, f32\) on one path and f32",
    ),
    "function or function": (
        "f = abs\nif flag:\n    f = int\nreturn f(x)  #!",
        "'f' is a function on one path",
    ),
    "no return": ("if flag:  #!\n    return x", "returns nothing on this path"),
    "endless": ("while True:  #?\n    x += 1", "never ends"),
    "nested result": ("return x, (x, x)  #!", "needs a number, and got a tuple"),
    "empty result": ("return ()  #!", "must return a tuple of 1"),
    "unpacking": ("a, b = x, x, x  #!\nreturn a", "cannot be unpacked into 2"),
    "literal too large": ("return n + 300  #!", r"300 does not fit u8\. Use a wider type"),
    "literal negative": ("return n * -1  #!", "-1 does not fit u8"),
    "literal in a branch": (
        "y = 300\nif flag:  #!\n    y = n\nreturn y + 1",
        "'y' becomes u8.*300 does not fit",
    ),
    "literal beyond 64 bits": ("return g.u64(n) + 2**64  #!", "does not fit u64"),
    "literal beyond floats": ("return x + 10**400  #!", "does not fit f32"),
    "bool minus bool": ("return flag - flag  #!", r"- is not defined for bool_ and bool_\. Use \^"),
    "mixed 64-bit": ("return g.u64(n) & g.i64(n)  #!", "& is not defined for u64 and i64"),
    "float shift": ("return x << 1  #!", "<< is not defined for f32 and int"),
    "matmul": ("return x @ x  #!", "matmul is not available"),
    "complex to real": ("return g.f32(x * 1j)  #!", "c64 cannot become f32"),
    "float range": ("for i in range(x):  #!\n    pass\nreturn x", "range needs integers, and got f32"),
    "zero step": ("for i in range(0, 5, 0):  #!\n    pass\nreturn x", "cannot be zero"),
    "loop over a number": ("for i in n:  #!\n    pass\nreturn x", "cannot loop over u8"),
    "index out of range": ("return (x, x)[2]  #!", "out of range for a tuple of 2"),
    "view of another size": ("return x.view(g.u64)  #!", "f32 cannot be viewed as u64"),
    "is": ("return x is n  #!", "'is' cannot compare f32 and u8"),
    "narrowing into a spec": ("return NARROW(x)  #!", "is u8, and got f32"),
}


def refusal(tmp_path, body):
    source = HEADER + textwrap.indent(body, "    ") + "\n@g.map\ndef NARROW(v: g.u8): return v\n"
    (tmp_path / "kernels.py").write_text(source)
    namespace = {}
    exec(compile(source, tmp_path / "kernels.py", "exec"), namespace)
    with pytest.raises(g.CompileError) as caught:
        g.map(namespace["kernel"]).compile("sm_75")
    return caught.value, source.splitlines()


@pytest.mark.parametrize(("body", "message"), CASES.values(), ids=CASES)
def test_a_refusal_gives_the_line_and_the_cause(tmp_path, body, message):
    error, source = refusal(tmp_path, body)
    place, quoted, cause = str(error).splitlines()
    assert place.startswith("kernels.py:") and place.endswith(", in kernel")
    line = source[int(place.removeprefix("kernels.py:").partition(",")[0]) - 1]
    assert quoted == f"    {line.strip()}"
    assert "#!" in line or "#?" in body  # Python's versions disagree on the line of the latter
    assert re.search(message, cause), cause
    assert error.__cause__ is None and error.__suppress_context__


def test_a_fault_in_a_helper_names_its_callers(tmp_path):
    error, _ = refusal(tmp_path, "return even(n)")
    lines = str(error).splitlines()
    assert lines[0] == "kernels.py:6, in odd" and "a set is not available" in lines[2]
    assert lines[3:] == ["Called from kernels.py:5, in even.", "Called from kernels.py:8, in kernel."]


def test_generators_and_nonlocal_are_refused():
    def yields(x):
        yield x

    def rebinds(x):
        def bump():
            nonlocal x
            x += 1

        bump()
        return x

    for function, message in [(yields, "'yield' is not"), (rebinds, "to a 'nonlocal' variable")]:
        with pytest.raises(g.CompileError, match=message):
            g.map(function)([1])


def test_a_kernel_that_would_grow_without_bound_is_refused():
    namespace = {}
    exec(
        "f0 = lambda x: x * x\n" + "".join(f"f{k + 1} = lambda x: f{k}(f{k}(x))\n" for k in range(30)),
        namespace,
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(g.CompileError, match="over 500 operations"):
        patch.setattr(builder, "MAX_NODES", 500)
        g.map(namespace["f30"])([1])


def test_a_mended_helper_is_seen_on_the_next_try():
    namespace = {"math": math}
    exec("def kernel(x): return helper(x)\ndef helper(x): return {x}", namespace)
    spec = g.map(namespace["kernel"])
    with pytest.raises(g.CompileError, match=r"<string>:2, in helper\na set"):
        spec([1])
    exec("def helper(x): return x + 1", namespace)
    assert spec([1]).tolist() == [2]


def test_every_error_is_a_gompute_error_and_pickles():
    errors = [cls("text") for cls in (g.CompileError, g.BackendUnavailableError, g.BrokenBuildError)]
    for error in [*errors, g.DriverError("text", g.Backend.HIP, 7, "name")]:
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, g.GomputeError) and type(copy) is type(error)
        assert (str(copy), vars(copy)) == ("text", vars(error))
    assert issubclass(g.BrokenBuildWarning, RuntimeWarning)
