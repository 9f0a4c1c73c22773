"""A seeded generator of kernels, with expressions, branches and loops over mixed dtypes.

It keeps clear of the documented departures from plain Python: a variable has one type for life, and
no math function, float power or float-to-integer cast appears. NumPy itself supplies every type.
"""

import random

import numpy as np

TYPES = [np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
TYPES += [np.float16, np.float32, np.float32, np.float64, np.float64]
OPERATORS = ["+", "-", "*", "+", "-", "*", "/", "//", "%", "<<", ">>", "&", "|", "^"]
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]
LITERALS = ["0", "1", "2", "3", "7", "64", "100", "0.0", "-0.0", "0.5", "-1.5", "0.1", "1e4"]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtypes = [self.random.choice(TYPES) for _ in range(3)]
        self.parameter = self.random.choice(TYPES)
        self.types = dict(zip("abcp", [*self.dtypes, self.parameter], strict=True))
        self.weak = ["n"]  # the Python integers in scope
        self.loops = 0
        self.lines = []

    def type_of(self, text):
        """None if NumPy refuses the expression."""
        samples = {name: kind(1) for name, kind in self.types.items()} | dict.fromkeys(self.weak, 1)
        try:
            with np.errstate(all="ignore"):
                result = eval(text, {"np": np, **samples})
        except TypeError:
            return None
        return type(np.asarray(result)[()])

    def cast(self, text, kind):
        source = self.type_of(text)
        if source is kind:
            return text
        if np.dtype(source).kind == "f" and np.dtype(kind).kind in "iu":
            text = f"{text} > 1"
        return f"np.{kind.__name__}({text})"

    def expression(self, depth):
        """One of a strong type."""
        while True:
            text = self.attempt(depth)
            if self.type_of(text):
                return text

    def attempt(self, depth):
        choose = self.random.choice
        if depth <= 0:
            return choose(list(self.types))
        x, y = self.expression(depth - 1), self.expression(self.random.randrange(depth))
        same = self.cast(y, self.type_of(x))
        weak = choose([*LITERALS, *self.weak * 3])
        return choose(
            [
                *[f"({x} {choose(OPERATORS)} {y})"] * 4,
                *[f"({x} {choose(OPERATORS)} {weak})"] * 2,
                f"({weak} {choose(OPERATORS)} {x})",
                f"({x} {choose(COMPARISONS)} {choose([y, weak])})",
                f"({choose('-~')}{x})",
                f"abs({x})",
                f"{choose(['min', 'max'])}({x}, {same})",
                f"({x} {choose(['and', 'or'])} {same})",
                f"({x} if {self.condition(depth - 1)} else {same})",
                self.cast(x, choose(TYPES)),
            ]
        )

    def condition(self, depth):
        choose = self.random.choice

        def test():
            right = choose([self.expression(0), choose(LITERALS)])
            return f"{self.expression(depth)} {choose(COMPARISONS)} {right}"

        uniform = f"{choose(self.weak)} {choose(COMPARISONS)} {self.random.randrange(4)}"
        forms = [test, test, lambda: f"{test()} and {test()}", lambda: f"not {test()} or {test()}"]
        forms += [lambda: uniform, lambda: f"{test()} < {self.expression(0)}", lambda: self.expression(depth)]
        return choose(forms)()

    def result(self):
        return f"return ({', '.join(self.variables)},)"

    def block(self, depth, indent, in_loop):
        for _ in range(self.random.randint(1, 3)):
            self.statement(depth, indent, in_loop)

    def statement(self, depth, indent, in_loop):
        def line(text):
            self.lines.append("    " * indent + text)

        choose = self.random.choice
        kind = choose(
            ["assign", "assign", "swap", "leave"] + ["if", "if", "for", "for", "while"] * (depth > 0)
        )
        first, second = self.random.sample(self.variables, 2)
        if kind == "assign":
            line(f"{first} = {self.cast(self.expression(2), self.types[first])}")
        elif kind == "swap":
            values = self.cast(second, self.types[first]), self.cast(first, self.types[second])
            line(f"{first}, {second} = {', '.join(values)}")
        elif kind == "leave":
            line(f"if {self.condition(1)}:")
            line("    " + choose([self.result(), *["break", "continue"] * 2 * in_loop]))
        elif kind == "if":
            for keyword in ["if", *["elif"] * self.random.randrange(2)]:
                line(f"{keyword} {self.condition(1)}:")
                self.block(depth - 1, indent + 1, in_loop)
        else:
            self.loop(kind, depth, indent, line)
        if kind in ("if", "for", "while") and self.random.random() < 0.4:
            line("else:")
            self.block(depth - 1, indent + 1, in_loop)

    def loop(self, kind, depth, indent, line):
        self.loops += 1
        name = f"i{self.loops}"
        varying = f"int({self.cast(self.expression(1), np.uint8)} % 5)"
        bound = self.random.choice(["3", "n", varying, varying, self.random.choice(self.weak)])
        if kind == "for":
            ranges = [f"range({bound})", f"range(1, {bound}, 2)", f"range({bound}, 0, -1)", "(2, 0, 1)"]
            line(f"for {name} in {self.random.choice(ranges)}:")
        else:
            line(f"{name} = 0")
            extra = self.random.choice(["", f" and ({self.condition(0)})"])
            line(f"while {name} < {bound}{extra}:")
            line(f"    {name} += 1")
        self.weak.append(name)
        self.block(depth - 1, indent + 1, True)
        self.weak.pop()

    def source(self):
        self.lines.append(f"def kernel(a, b, c, *, p: np.{self.parameter.__name__}, n: int):")
        self.variables = ["v", "w", "x", "y"]
        for name in self.variables:
            text = self.expression(1)
            self.lines.append(f"    {name} = {text}")
            self.types[name] = self.type_of(text)
        for _ in range(3):
            self.statement(3, 1, False)
        self.lines.append(f"    {self.result()}")
        return "\n".join(self.lines)
