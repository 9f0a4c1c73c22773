"""Specs and handles in another process, and their Dask tokens."""

import copy
import pickle
import subprocess
import sys
import textwrap
import threading

import cloudpickle
import numpy as np
import pytest
from dask.base import tokenize

import gompute_py as g
from tests.support import run_python

X = np.array([1, 2, 3], g.f32)


@g.map
def triple(x: g.f32):
    return 3 * x


total = g.sum()


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_modules_spec_goes_by_name(protocol):
    for spec in (triple, total):
        data = pickle.dumps(spec, protocol)
        assert pickle.loads(data) is spec
        assert __name__.encode() in data and len(data) < 200
    assert len(cloudpickle.dumps(triple)) < 200


def test_a_module_that_is_registered_with_cloudpickle_goes_by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        data = cloudpickle.dumps(triple)
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    assert triple.__wrapped__.__code__.co_code in data and pickle.loads(data) is triple


def test_a_copy_of_a_spec_is_the_spec():
    lock = threading.Lock()
    spec = g.map(lambda x: x if lock else 0)
    assert copy.deepcopy([spec])[0] is spec and copy.copy(spec) is spec
    with pytest.raises(TypeError, match="lock"):
        pickle.dumps(spec)


NOTEBOOK = """
import enum, math, operator, types
from dataclasses import dataclass
from typing import NamedTuple
import numpy as np
import gompute_py as g
from tests.interop import test_pickling as library

GAIN, BOOST = 2.0, 3.0
settings = types.SimpleNamespace(offset=10.0)

class Mode(enum.Enum):
    ON = 1
    OFF = 2

@dataclass
class Window:
    high: g.f32
    def clip(self, x):
        return min(x, self.high) * GAIN
    def apply(self, x):
        return clipped(x, window=self)

class Best(NamedTuple):
    value: float
    place: int
    def boosted(self):
        return self.value * BOOST

class Model:
    def __init__(self):
        self.weight = 5.0
        self.forward = g.map(lambda x: x * self.weight)
        self.loss = g.sum(lambda x: self.forward(x) - 1)
        self.kernel = g.AutoKernel(self.forward)

def helper(x):
    return x * GAIN + settings.offset + library.SHIFT

def make(step):
    spec = g.map(lambda x: x + step)
    spec(X)
    step = 1000
    return spec

@g.map(name="renamed", block_size=64)
def scaled(x):
    '''Scales.'''
    return helper(x)

@g.map
def clipped(x: g.f32, *, window: Window, mode=Mode.ON):
    return window.clip(x) if mode == Mode.ON else x

@g.map
def inner(x):
    return x * GAIN

@g.raw
def fill(out: g.Array[g.f32], *, step: float):
    out[g.thread_idx().x] = helper(step)

X = np.array([1, 2, 3], g.f32)
BEST = Best(2.0, 0)
library.SHIFT = 100.0
calls = {
    "map": (scaled, (X.astype(g.f64),), {}),
    "classes": (clipped, (X,), {"window": Window(2)}),
    "closure": (make(7), (X,), {}),
    "cycle": (Model().loss, (X,), {}),
    "calls a spec": (g.map(lambda x: inner(x) + library.triple(x)), (X,), {}),
    "sum": (g.sum(scaled), (X,), {}),
    "a tuple's method": (g.map(lambda x: x * (lambda b: b.boosted())(BEST)), (X,), {}),
    "bare": (g.max(), (X,), {}),
    "odd": (g.map(lambda x: (x & 1) * GAIN), ([2, 3],), {}),
    "reduce": (g.reduce(lambda a, b: a if a.value > b.value else b, Best(-math.inf, 0),
                        of=lambda x, i: Best(x, i)), (X, g.index(3)), {}),
    "fuse": (g.fuse(library.triple, lambda x, *, k=1: x + k, g.sum(lambda x: x * GAIN)), (X,), {}),
    "gather": (g.gather(out_of_range="skip"), (X, [2, 9]), {}),
    "scatter": (g.scatter(out_of_range="skip"), (X, [1, 0, 9]), {"out": np.zeros(2, g.f32)}),
    "raw": (fill, (np.zeros(2, g.f32),), {"step": 1}),
    "bincount": (g.bincount(lambda x: int(x * GAIN), bins=5, out_of_range="skip"), (X,), {}),
}
"""
SHIFT = 0.0
RESULTS = {
    "map": [112, 114, 116],
    "classes": [2, 4, 4],
    "closure": [8, 9, 10],
    "cycle": 27,
    "calls a spec": [5, 10, 15],
    "sum": 342,
    "a tuple's method": [6, 12, 18],
    "bare": 3,
    "odd": [0, 2],
    "reduce": [3, 2],
    "fuse": 42,
    "gather": [3, 0],
    "scatter": [2, 1],
    "raw": [112, 112],
    "bincount": [0, 0, 1, 0, 1],
}


def test_a_notebooks_specs_run_in_a_fresh_process_with_the_values_of_their_first_use(tmp_path):
    file = str(tmp_path / "calls.pickle")
    run_python(
        NOTEBOOK
        + textwrap.dedent(f"""
        import cloudpickle, inspect
        import dask.array as da
        from dask.base import tokenize
        tokens = {{name: tokenize(spec) for name, (spec, _, _) in calls.items()}}  # the first use
        GAIN = BOOST = settings.offset = library.SHIFT = -1.0
        inner(X)
        faces = [(repr(s), s.__doc__, str(inspect.signature(s))) for s, _, _ in calls.values()]
        with open({file!r}, "wb") as file:
            cloudpickle.dump((Window, calls, tokens, faces, calls["odd"][0](da.arange(3)).name), file)
        """)
    )
    run_python(f"""
        import contextlib, inspect, pickle
        import dask.array as da
        import numpy as np
        import gompute_py as g
        from dask.base import tokenize

        def load():
            with open({file!r}, "rb") as file:
                return pickle.load(file)

        Window, calls, tokens, faces, key = load()
        with contextlib.suppress(g.CompileError):  # which must not make it forget the sender's values
            calls["odd"][0](np.ones(1))
        assert calls["odd"][0](da.arange(3)).name == key
        results = {{name: spec(*a, **k) for name, (spec, a, k) in calls.items() if name != "raw"}}
        fill, (results["raw"],), params = calls["raw"]
        fill[1, 2](results["raw"], **params)
        assert {{name: np.array(r).tolist() for name, r in results.items()}} == {RESULTS!r}, results
        assert type(results["reduce"]).__name__ == "Best"
        assert Window(1).apply([5]).tolist() == [2]
        assert calls["bare"][0](lambda x: -x)([4, 5]) == -4
        assert calls["map"][0]._definition.block_size == 64
        assert faces == [(repr(s), s.__doc__, str(inspect.signature(s))) for s, _, _ in calls.values()]
        landed = {{name: tokenize(spec) for name, (spec, _, _) in calls.items()}}
        assert landed == tokens, [name for name in tokens if landed[name] != tokens[name]]
        assert all(again[0] is calls[name][0] for name, again in load()[1].items())
    """)


def test_plain_pickle_takes_a_scripts_specs_to_a_pool_of_processes(tmp_path):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
        import functools, multiprocessing
        from dataclasses import dataclass
        import gompute_py as g

        @dataclass
        class Gain:
            value: float

        if __name__ == "__main__":
            @g.map
            def scaled(x, *, gain: Gain):
                return x * gain.value

            with multiprocessing.get_context("spawn").Pool(1) as pool:
                (result,) = pool.map(functools.partial(g.AutoKernel(scaled), gain=Gain(2)), [[1, 2]])
            print(result.tolist())
        """)
    )
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "[2.0, 4.0]\n", done.stderr


def test_bytecode_of_another_python_is_refused():
    function, (_, *rest) = g.map(lambda x: x).__reduce__()
    with pytest.raises(ValueError, match=r"bytecode of Python 3\.9"):
        function((3, 9), *rest)


def test_a_handle_probes_again_at_its_first_use(drivers, monkeypatch):
    monkeypatch.setenv("GOMPUTE_BACKENDS", "cpu")
    data = pickle.dumps(g.AutoKernel(triple))
    monkeypatch.delenv("GOMPUTE_BACKENDS")
    kernel = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert repr(kernel) == "<AutoKernel triple, not yet probed>"
    assert kernel(X).tolist() == [3, 6, 9] and len(drivers["cuda"].launches) == 1
    assert "cuda: chosen" in pickle.loads(data).explain()
    assert pickle.loads(data).selected() == "cuda"
    assert pickle.loads(pickle.dumps(g.Kernel(triple, "hip"))).selected() == "hip"


def test_strict_and_require_travel(drivers, monkeypatch):
    handles = g.AutoKernel(triple), g.AutoKernel(triple, strict=True), g.AutoKernel(triple, require="cuda")
    lax, strict, needy = pickle.loads(pickle.dumps(handles))
    drivers["cuda"].fail("cuInit", 803)
    with pytest.warns(g.BrokenBuildWarning):
        assert lax.selected() == "hip"
    for _ in range(2):
        with pytest.raises(g.BrokenBuildError):
            strict(X)
    monkeypatch.setenv("GOMPUTE_BACKENDS", "cpu")
    with pytest.raises(g.BackendUnavailableError):
        needy(X)


def test_a_closed_handle_stays_closed():
    kernel = g.Kernel(triple, "cpu")
    landed = pickle.loads(pickle.dumps(kernel))
    kernel.close(), landed.close()
    assert repr(landed) == "<Kernel triple, closed>"
    for use in (lambda: pickle.dumps(kernel), lambda: landed(X), landed.selected):
        with pytest.raises(ValueError, match="is closed"):
            use()


VARIANTS = """
import operator
import gompute_py as g

class Hidden:
    __slots__ = ["value"]
    def __init__(self, value):
        self.value = value

def built(constant=1.0, helper="x + K", body="helper(x)", annotation="", make="g.map(f)"):
    scope = {"g": g, "operator": operator, "K": constant}
    exec(f"def helper(x): return {helper}\\ndef f(x{annotation}): return {body}\\nspec = {make}", scope)
    return scope["spec"]

def hiding(value):
    box = Hidden(value)
    return g.map(lambda x: x * (lambda b: b.value)(box))

makers = ["g.sum(f)", "g.max(f)", "g.map(f, name='h')", "g.fuse(f, f)", "g.fuse(f, helper)",
          "g.reduce(operator.add, 0, of=f)", "g.reduce(operator.add, 1, of=f)",
          "g.reduce(operator.mul, 1, of=f)",
          "g.bincount(f, bins=2)", "g.bincount(f, bins=3)", "g.bincount(f, bins=3, out_of_range='skip')"]
things = [
    built(), built(2.0), built(1), built(g.f32(1)), built(0.0), built(-0.0), built(helper="x - K"),
    built(body="-helper(x)"), built(annotation=": g.f32"), *(built(make=make) for make in makers),
    g.gather(), g.gather(out_of_range="skip"), g.scatter(), g.scatter(out_of_range="skip"),
    g.index(3), g.index(4), g.index(3, g.i32),
]
things += [g.Kernel(things[0], "cpu"), g.AutoKernel(things[0]), g.AutoKernel(things[0], strict=True),
           g.AutoKernel(things[1])]
"""


def test_tokens_are_equal_across_processes_and_differ_with_the_kernel(monkeypatch):
    monkeypatch.setenv("GOMPUTE_BACKENDS", "cpu")
    scope = {"__name__": "variants"}
    exec(VARIANTS, scope)
    tokens = [tokenize(thing, ensure_deterministic=True) for thing in scope["things"]]
    assert len(set(tokens)) == len(tokens)
    assert tokenize(scope["built"]()) == tokens[0]
    assert tokenize(scope["hiding"](1)) != tokenize(scope["hiding"](2))
    printed = run_python(
        VARIANTS + "from dask.base import tokenize\nprint(*map(tokenize, things))", {"PYTHONHASHSEED": "7"}
    )
    assert printed.stdout.split() == tokens


HEADER = "import enum, typing\nimport numpy as np\nimport pandas as pd\nimport gompute_py as g\n"
ROUTES = {
    "an enum's value": "class P(enum.Enum):\n A = {}.5\nf = g.map(lambda x: x * P.A.value)",
    "a tuple's property": "class P(typing.NamedTuple):\n a: float\n m = property(lambda s: s.a * {})\n"
    "f = g.map(lambda x: P(x).m)",
    "a class method": "class P:\n K = {}\n m = classmethod(lambda c, x: x * c.K)\n"
    " go = lambda s, x: s.m(x)\np = P()\nf = g.map(lambda x: p.go(x))",
    "a property of self": "class P:\n m = property(lambda s: s.d['k'])\n go = lambda s, x: x * s.m\n"
    "p = P()\np.d, p.other = dict(k={}), object()\nf = g.map(lambda x: p.go(x))",
    "a function's attribute": "h = lambda: 0\nh.k = {}\nf = g.map(lambda x: x * (lambda q: q.k)(h))",
    "a default table": "f = g.map(lambda x, *, t=np.array([{}.0]): x * t[0])",
    "a default input": "f = g.map(lambda x, y=np.arange(4).reshape(2, 2).swapaxes(1, {} - 1): x * y)",
    "a Series": "row = pd.Series(dict(gain={}))\nf = g.map(lambda x: x * row.gain)",
}


def cell(source):
    scope = {"__name__": "__main__"}
    exec(HEADER + source, scope)
    return scope


@pytest.mark.parametrize("source", ROUTES.values(), ids=ROUTES)
def test_a_token_follows_a_constant_by_any_route_and_nothing_else(source):
    first, again, second = (tokenize(cell(source.format(value))["f"]) for value in (1, 1, 2))
    assert first == again != second


def test_a_kernel_that_reaches_endless_objects_has_a_token_of_its_own(monkeypatch):
    monkeypatch.setattr("gompute_py.fingerprint.reach._MAX_OBJECTS", 50)
    source = "class P:\n k, up = 1, property(lambda s: P())\np = P()\nf = g.map(lambda x: x * p.up.k)"
    first, second = cell(source)["f"], cell(source)["f"]
    assert tokenize(first) == tokenize(first) != tokenize(second)


LATE = None


def test_a_spec_that_a_module_gets_after_its_import_goes_by_value(monkeypatch):
    spec = g.map(lambda x: x + 1)
    monkeypatch.setitem(globals(), "LATE", spec)
    data = pickle.dumps(spec)
    monkeypatch.undo()
    assert pickle.loads(data) is spec


def test_a_snapshot_does_not_follow_our_own_functions_into_every_module():
    spec = g.map(lambda i: g.fma(g.Random(1, i).uniform(), 2.0, 1.0))
    expected = spec(g.index(3))
    assert id(sys.modules) not in spec._definition.captures.visited
    assert pickle.loads(pickle.dumps(spec))(g.index(3)).tolist() == expected.tolist()
