"""What `setp` and `set` compute."""

import numpy as np

from .forms import DTYPES, Form, form

_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
# A comparison that a NaN satisfies is the negation of one that it fails.
_NEGATIONS = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}

_TESTS_AND_TYPES = [
    ("eq|ne", "b(?:16|32|64)"),
    ("eq|ne|lt|le|gt|ge", "[su](?:16|32|64)"),
    ("|".join(_UNSIGNED), "u(?:16|32|64)"),
    ("|".join([*_ORDERED, *_NEGATIONS]), "f32|f64"),
]


def _test(name):
    if name in _NEGATIONS:
        opposite = _ORDERED[_NEGATIONS[name]]
        return lambda a, b: ~opposite(a, b)
    return _ORDERED[_UNSIGNED.get(name, name)]


def _set_predicate(name, type_name):
    return Form(_test(name), "pred", (type_name, type_name))


def _set_value(name, result, type_name):
    test, true = _test(name), np.array([1 if result == "f32" else -1]).astype(DTYPES[result])
    return Form(lambda a, b: test(a, b) * true, result, (type_name, type_name))


for _tests, _types in _TESTS_AND_TYPES:
    form(rf"setp\.({_tests})\.({_types})")(_set_predicate)
    form(rf"set\.({_tests})\.([suf]32)\.({_types})")(_set_value)
