"""A fused function follows whatever it reads, and is not traced again while that stays the same.

Each case is a script. It defines `f`, and `put(v)`, which changes what `f` reads.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgen
from opgen.transforms import traced

X = np.array([-1.0, 2.0])
PRELUDE = """
import abc, array, builtins, collections, contextlib, contextvars, ctypes, dataclasses, decimal
import enum, functools, io, itertools, math, operator, os, queue, random, sys, threading, time
import types, typing, weakref
import numpy as np
import opgen
from opgen import ops

class Box:
    s = 1.0

box, w, s = Box(), np.ones(2), 1.0

def put(v):
    global s
    box.s = s = w[:] = v
"""

# These keep their trace until something changes.
WATCHED = {
    "context variable": "c = contextvars.ContextVar('c')\nf = lambda x: x * c.get()\nput = c.set",
    "large array": "w = np.ones(200_000)\nf = lambda x: x * w[-1]",
    "id": "a = type('A', (), {})\no, t = a(), {}\nf = lambda x: x * t.get(id(o), 1)\n"
    "kept = [a() for _ in range(3)]\nt.update(zip(map(id, kept), (2, 3, 4)))\n"
    "put = lambda v: globals().update(o=kept.pop(0))",
    "global": "f = lambda x: x * s",
    "helper": "g = lambda: math.sqrt(s)\nf = lambda x: ops.relu(x) * g() + np.tanh(x)",
    "generator expression": "f = lambda x: sum(x * s for _ in range(2))",
    "default": "f = lambda x, k=1.0: x * k\ndef put(v): f.__defaults__ = (v,)",
    "keyword default": "f = lambda x, *, k=1.0: x * k\ndef put(v): f.__kwdefaults__['k'] = v",
    "code": "f = lambda x: x\ndef put(v): f.__code__ = eval(f'lambda x: x * {v}').__code__",
    "shadowed builtin": "f = lambda x: x * abs(2)\ndef put(v): globals()['abs'] = lambda _: v",
    "partial": "f = functools.partial(lambda x, k: x * k, k=1)\ndef put(v): f.keywords['k'] = v",
    "class attribute": "f = lambda x: x * box.s\ndef put(v): Box.s = v",
    "new __dict__": "f = lambda x: x * box.s\ndef put(v): box.__dict__ = {'s': v}",
    "new class": "f = lambda x: x * box.s\ndef put(v): box.__class__ = type('B', (), {'s': v})",
    "metaclass": "class M(type): s = 1\nclass C(metaclass=M): pass\nf = lambda x: x * C.s\n"
    "def put(v): M.s = v",
    "slots": "class S: __slots__ = ('s',)\nbox = S()\nf = lambda x: x * box.s",
    "property": "class P:\n k = property(lambda self: s)\np = P()\nf = lambda x: x * p.k",
    "descriptor": "class D:\n def __get__(*_): return s\nclass C: k = D()\nf = lambda x: x * C().k",
    "__getattr__": "class G:\n def __getattr__(*_): return s\ng = G()\nf = lambda x: x * g.k",
    "__getattribute__": "class G:\n def __getattribute__(self, name):\n"
    "  return super().__getattribute__({'k': 's'}.get(name, name))\n"
    "box = G()\nf = lambda x: x * box.k",
    "a method's computed name": "class G:\n def f(self, x): return x * getattr(self, 'S'.lower())\n"
    "box = G()\nf = box.f",
    "getattr with a default": "f = lambda x: x * getattr(box, 'k', 1)\ndef put(v): box.k = v",
    "module __getattr__": "m = types.ModuleType('m')\nm.__getattr__ = lambda _: s\n"
    "f = lambda x: x * m.k",
    "operator method": "class R:\n def __mod__(self, x): return x * s\n"
    "r = R()\nf = lambda x: r % x",
    "overriding __call__": "class A:\n def __call__(self, x): return x\nclass B(A): pass\nf = B()\n"
    "def put(v): B.__call__ = lambda self, x: x * v",
    "constructor": "class C:\n def __init__(self): self.k = s\nf = lambda x: x * C().k",
    "dataclass": "@dataclasses.dataclass\nclass C: s: float\nbox = C(1)\nf = lambda x: x * box.s",
    "dataclass ==": "@dataclasses.dataclass\nclass C: s: float\nbox, two = C(1), C(2.0)\n"
    "f = lambda x: x * (box == two)",
    "namespace ==": "box, two = types.SimpleNamespace(), types.SimpleNamespace(s=2.0)\n"
    "f = lambda x: x * (box == two)",
    "format string": "f = lambda x: x * float('{0.s}'.format(box))",
    "format in a variable": "t = '{0.s}'\nf = lambda x: x * float(t.format(box))",
    "namespace in a list": "box = types.SimpleNamespace()\nc = [box]\n"
    "f = lambda x: x * len(str(c))",
    "new special method": "f = lambda x: x * (2 if box else 3)\n"
    "def put(v): v > 2 and setattr(Box, '__bool__', lambda _: False)",
    "new base": "class B(Box): pass\nf = lambda x: x * B.s\n"
    "def put(v): B.__bases__ = (type('A', (), {'s': v}),)",
    "cached property": "class P:\n k = functools.cached_property(lambda _: s)\np = P()\n"
    "f = lambda x: x * p.k\ndef put(v): globals()['s'] = v; vars(p).clear()",
    "attribute of an op": "box = opgen.loads('{inputs: [x], outputs: [y], forward: y = x}')\n"
    "f = lambda x: box(x) * box.s",
    "named tuple": "N = collections.namedtuple('N', 'w')\nn = N(w)\nf = lambda x: x * n.w.max()",
    "enum": "E = enum.Enum('E', 'A B')\nf = lambda x: x * e.value if e is E.A else x / 2\n"
    "def put(v): globals()['e'] = E.A if v > 2 else E.B",
    "abstract class": "class A(abc.ABC):\n def f(self, x): return x * s\nf = A().f",
    "context manager": "@contextlib.contextmanager\ndef c(): yield s\n"
    "def f(x):\n with c() as k: return x * k",
    "subclass of float": "class F(float): pass\nf = lambda x: x * float(s)\n"
    "def put(v): globals()['s'] = F(v)",
    "NumPy scalar": "f = lambda x: x * s\ndef put(v): globals()['s'] = np.float32(v)",
    "generic class": "class G(typing.Generic[typing.AnyStr]): pass\n"
    "box = G()\nf = lambda x: x * box.s",
    "one method under two names": "class R:\n __mul__ = __neg__ = lambda *_: 1\nr = R()\n"
    "f = lambda x: x * (r * 2)\ndef put(v): R.__mul__ = lambda *_: v",
    "set": "c = set()\nf = lambda x: x * sum(c)\nput = c.add",
    "dict view": "c = vars(box).values()\nf = lambda x: x * sum(c)",
    "mapping proxy": "c = types.MappingProxyType(vars(box))\nf = lambda x: x * c['s']",
    "chain map": "c = collections.ChainMap({}, vars(box))\nf = lambda x: x * c['s']",
    "order of a dict": "c = collections.OrderedDict({2.0: 0, 5.5: 0, 0.25: 0})\n"
    "f = lambda x: x * list(c)[-1]\nput = c.move_to_end",
    "environment": "f = lambda x: x * float(os.getenv('SCALE'))\n"
    "def put(v): os.environ['SCALE'] = str(v)",
    "attribute of a library": "f = lambda x: x * math.scale\ndef put(v): math.scale = v",
    "wrapper named like a library's": "f = functools.wraps(np.isscalar)(lambda x: x * s)",
    "nested transform": "g = opgen.grad(lambda x: x * x * s)\nf = lambda x: g(x) + 1",
    "another transform": "h = lambda x: x * x\nf = lambda x: g(x)\n"
    "def put(v): globals()['g'] = (opgen.grad if v > 2 else opgen.fuse)(h)",
    "written once": "def f(x):\n if box.s is None: box.s = 2.0\n return x * box.s\n"
    "def put(v): box.s = None if v == 2 else v",
    "written and restored": "def f(x):\n old, box.s = box.s, 3\n y = x * box.s\n box.s = old\n"
    " return y * old",
    "input and maximum": "f = lambda x: x * w / max(w.max(), 1e-6)",
    "input and branch": "f = lambda x: x * w if w[0] > 2 else x + w",
    "input and mask": "f = lambda x: x * w * len(w[w > 2])",
    "input and derived": "f = lambda x: x * w * (3 if (w * 2).sum() > 9 else 1)",
    "input and loop": "f = lambda x: x * w * len([each for each in w if each > 2])",
    "input and alias": "box.u = w\nf = lambda x: x * w * int(box.u[0])",
    "input in a list": "c = [w]\nf = lambda x: x * c[0] * int(max(map(max, c)))",
    "input in two lists": "c = d = [w]\nf = lambda x: x * c[0] * int(d[0][0])",
    "input and a bound method": "top = w.max\nf = lambda x: x * w * int(top())",
    "helper on tracers and numbers": "g = lambda a: a * w\nf = lambda x: g(x) * int(g(1.0)[0])",
    "local that stops being traced": "def f(x):\n y, x = x * w, 2\n return y * int((x * w)[0])",
    "size times an input": "f = lambda x: x * w * int((np.ndim(x) * w)[0])",
    "0-d attribute": "a = np.array(1.0)\nf = lambda x: ops.elu(x * a, a)\ndef put(v): a[()] = v",
    "reshaped in place": "f = lambda x: x * w * w.ndim\n"
    "def put(v): w.resize((1, 2) if v > 2 else (2,), refcheck=False)",
}

# opgen cannot tell when these change.
UNWATCHED = {
    "clock": "def put(v): globals()['start'] = time.time() - v * 1e3\n"
    "f = lambda x: x * round((time.time() - start) / 250)",
    "file": "f = lambda x: x * float(path.read_text())\ndef put(v): path.write_text(str(v))",
    "np.load": "f = lambda x: x * np.loadtxt(path).item()\ndef put(v): path.write_text(str(v))",
    "stream": "c = io.StringIO()\nf = lambda x: x * c.tell()\ndef put(v): c.write('a')",
    "thread local": "box = threading.local()\nf = lambda x: x * box.s",
    "lru_cache": "g = functools.cache(lambda: s)\nf = lambda x: x * g()\n"
    "def put(v): globals()['s'] = v; g.cache_clear()",
    "weak reference": "r = weakref.ref(box)\nf = lambda x: x * r().s",
    "weak proxy": "r = weakref.proxy(box)\nf = lambda x: x * r.s",
    "ctypes": "c = ctypes.c_double()\nf = lambda x: x * c.value\ndef put(v): c.value = v",
    "array.array": "c = array.array('d')\nf = lambda x: x * c[-1]\nput = c.append",
    "bytearray": "c = bytearray()\nf = lambda x: x * len(c)\ndef put(v): c.append(1)",
    "memoryview": "c = memoryview(w)\nf = lambda x: x * c[0]",
    "object array": "c = np.array([box])\nf = lambda x: x * c[0].s",
    "ufunc of Python": "g = np.frompyfunc(lambda _: s, 1, 1)\nf = lambda x: x * g(0)",
    "library's setting": "f = lambda x: x * decimal.getcontext().prec\n"
    "def put(v): decimal.setcontext(decimal.Context(28 if v < 1 else int(v)))",
    "computed name": "f = lambda x: x * getattr(box, 'S'.lower())",
    "computed name outside a class": "g = lambda self: getattr(self, 'S'.lower())\n"
    "f = lambda x: x * g(box)",
    "attrgetter": "g = operator.attrgetter('s')\nf = lambda x: x * g(box)",
    "__dict__": "f = lambda x: x * box.__dict__['s']",
    "__globals__": "f = lambda x: x * put.__globals__['s']",
    "eval": "f = lambda x: x * eval('s')",
    "frame": "f = lambda x: x * sys._getframe().f_globals['s']",
    "match": "class B(Box): __match_args__ = ('s',)\nbox = B()\n"
    "def f(x):\n match box:\n  case B(k): return x * k",
    "another thread": "def f(x):\n c = []\n t = threading.Thread(target=lambda: c.append(s))\n"
    " t.start(); t.join()\n return x * c[0]",
}

# Each call of these changes what the next one reads.
MOVING = {
    "random": "r = random.Random(0)\nf = lambda x: x * r.random()",
    "NumPy's random": "r = np.random.default_rng(0)\nf = lambda x: x * r.normal()",
    "iterator": "c = itertools.count()\nf = lambda x: x * next(c)",
    "generator": "c = (k for k in range(99))\nf = lambda x: x * next(c)",
    "counter": "def f(x):\n global s\n s += 1\n return x * s",
    "counter in a branch": "c = [0]\ndef f(x):\n c[0] += 1\n return x if c[0] < 3 else -x",
    "counter that a helper reads": "g = lambda: s\ndef f(x):\n global s\n s += 1\n return x * g()",
    "attribute that a helper reads": "g = lambda: box.s\ndef f(x):\n box.s += 1\n return x * g()",
    "list that a helper reads": "c = d = []\ng = lambda: len(d)\n"
    "def f(x):\n c.append(1)\n return x * g()",
    "list in a list": "d = []\nc = [d]\ng = lambda: len(d)\n"
    "def f(x):\n c[0] += [1]\n return x * g()",
    "append of one's own": "class L:\n def append(self, k): box.s += k\nc = L()\n"
    "g = lambda: box.s\ndef f(x):\n c.append(1)\n return x * g()",
    "setter": "class P:\n k = property(None, lambda _, k: put(s + k))\np = P()\ng = lambda: s\n"
    "def f(x):\n p.k = 1\n return x * g()",
    "walrus": "def f(x):\n global s\n return x * (s := s + 1)",
    "pop": "c = list(range(99))\nf = lambda x: x * c.pop()",
    "mutable default": "def f(x, c=[]):\n c.append(1)\n return x * len(c)",
    "array": "def f(x):\n w[0] += 1\n return x * w",
    "array in place": "def f(x):\n global w\n w *= 2\n return x * w",
    "array as out": "def f(x):\n np.add(w, 1, out=w)\n return x * w",
}

TALLIES = {
    "append": "c = []\ndef f(x):\n c.append(x.dtype)\n return x * w\ncount = lambda: len(c)",
    "global": "n = 0\ndef f(x):\n global n\n n += 1\n return x * w\ncount = lambda: n",
    "nonlocal": "def make(n=0):\n def f(x):\n  nonlocal n\n  n = n + 1\n  return x * w\n"
    " return f, lambda: n\nf, count = make()",
    "item": "c = {'n': 0}\ndef f(x):\n c['n'] += 1\n return x * w\ncount = lambda: c['n']",
    "attribute": "box = types.SimpleNamespace(n=0, s=2)\ndef f(x):\n box.n += 1\n box.last = x\n"
    " return x * w\ncount = lambda: box.n",
}

# These only compute with `w`.
INPUTS = {
    "operators": "f = lambda x: (w * x - w) / w",
    "op": "f = lambda x: ops.rms_norm(ops.gelu(x + w), weight=w) * w",
    "NumPy": "f = lambda x: np.maximum(np.tanh(x) * w, w).sum() * w",
    "locals": "def f(x):\n y = x * 2\n y += w\n return y * w if w is not None else y",
    "metadata": "f = lambda x: x * w / w.shape[0]",
    "item": "c = {'w': [w]}\nf = lambda x: x * c['w'][0]",
    "layers": "class L:\n def __call__(self, x): return x * self.w\nL.w, c = w, [L(), L()]\n"
    "def f(x):\n for each in c: x = each(x)\n return x",
    "large": "w = np.ones((100_000, 2))\nf = lambda x: (x * w).sum(0)",
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("SCALE", "1")
    monkeypatch.setattr("math.scale", 1, raising=False)

    def run(text):
        names = {"__name__": "script", "path": tmp_path / "scale"}
        exec(PRELUDE + text, names)
        return names

    return run


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each trace."""
    made, record = [], traced.record
    monkeypatch.setattr(traced, "record", lambda *args: made.append(1) or record(*args))
    return made


def is_kept(fused):
    return "traced on every call" not in opgen.show(fused, X, target="numpy")


@pytest.mark.parametrize("case", WATCHED | UNWATCHED)
def test_a_change_is_followed(case, script, traces):
    names = script((WATCHED | UNWATCHED)[case])
    fused = opgen.fuse(names["f"], backend="numpy")
    for value in (2.0, 5.5, 0.25):
        names["put"](value)
        for _ in range(3):
            count = len(traces)
            np.testing.assert_allclose(fused(X), names["f"](X))
        assert (len(traces) == count) == is_kept(fused) == (case in WATCHED)


@pytest.mark.parametrize("case", MOVING)
def test_a_function_that_changes_what_it_reads_is_right_on_every_call(case, script):
    plain, fused = script(MOVING[case])["f"], opgen.fuse(script(MOVING[case])["f"], backend="numpy")
    for _ in range(12):
        np.testing.assert_allclose(fused(X), plain(X))
    assert not is_kept(fused)


@pytest.mark.parametrize("case", TALLIES)
def test_counting_traces_does_not_cause_them(case, script):
    names = script(TALLIES[case])
    fused = opgen.fuse(names["f"], backend="numpy")
    for value in (2.0, 3.0, 4.0):
        names["w"] = np.full(2, value)
        np.testing.assert_array_equal(fused(X), X * value)
    assert names["count"]() == 1


@pytest.mark.parametrize("case", INPUTS)
def test_an_input_may_change_with_no_new_trace(case, script, traces):
    names = script(INPUTS[case])
    fused = opgen.fuse(names["f"], backend="numpy")
    for value in (2.0, 5.5, 0.25):
        names["put"](value)
        np.testing.assert_allclose(fused(X), names["f"](X))
    assert len(traces) == 1


TRANSFORMS = {
    "fuse": lambda f, **options: opgen.fuse(f, **options),
    "grad": lambda f, **options: (lambda g: lambda x: g(x) * x)(opgen.grad(f, **options)),
    "vmap": lambda f, **options: opgen.vmap(f, **options),
    "vjp": lambda f, **options: lambda x: opgen.vjp(f, x, **options)[1](x)[0],
    "jvp": lambda f, **options: lambda x: opgen.jvp(f, (x,), (x,), **options)[1],
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("case", ["global", "context variable"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transform_follows_unless_it_is_frozen(transform, case, frozen, script):
    names = script((WATCHED | UNWATCHED)[case])
    inner, w = names["f"], np.array(1.0)
    call = TRANSFORMS[transform](lambda x: inner(x) * w, backend="numpy", frozen=frozen)
    for value in (2.0, 5.5, 0.25):
        names["put"](value)
        w += 1
        np.testing.assert_allclose(call(X), X * w * (2.0 if frozen else value))


def test_a_transform_of_a_frozen_function_is_frozen(traces):
    gradient = opgen.grad(opgen.fuse(lambda x: x * np.random.rand(2), frozen=True), backend="numpy")
    np.testing.assert_array_equal(gradient(X), gradient(X))
    assert len(traces) == 1 and is_kept(gradient)


def test_vjp_leaves_a_function_its_own_frozen():
    for f in (lambda x, frozen=False: x * (1 + frozen), lambda x, **k: x * (1 + k["frozen"])):
        np.testing.assert_array_equal(opgen.vjp(f, X, frozen=True, backend="numpy")[0], 2 * X)


def test_a_write_by_another_thread_during_the_trace_is_seen():
    scale = [2.0]

    def f(x):
        return opgen.ops.relu(x * scale[0])

    def interrupt(frame, event, _):
        if event == "return" and frame.f_code is f.__code__:
            writer = threading.Thread(target=scale.__setitem__, args=(0, 5.0))
            writer.start()
            writer.join()

    fused = opgen.fuse(f, backend="numpy")
    sys.setprofile(interrupt)
    try:
        assert fused(X)[1] == 4
    finally:
        sys.setprofile(None)
    assert fused(X)[1] == 10


def test_a_function_that_sets_the_seed_sets_it_on_every_call():
    def f(x):
        opgen.manual_seed(1)
        return opgen.ops.dropout(x)[0]

    fused, x = opgen.fuse(f), np.ones(64)
    for _ in range(4):
        np.testing.assert_array_equal(fused(x), fused(x))


def test_threads_share_a_function_while_they_trace_it():
    weights = [np.full(2, float(at)) for at in range(6)]
    fused = opgen.fuse(lambda x, at: x * weights[at], backend="numpy")
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda at: fused(X, at % 6), range(48)))
    np.testing.assert_array_equal(found, [X * (at % 6) for at in range(48)])


def test_a_class_given_as_an_argument_is_watched():
    class Config:
        rate = 2.0

    fused = opgen.fuse(lambda x, config: x * config.rate, backend="numpy")
    for Config.rate in (2.0, 5.5):
        np.testing.assert_array_equal(fused(X, Config), X * Config.rate)


@pytest.mark.parametrize("hooks", [["trace"], ["trace", "profile"]])
def test_a_debugger_keeps_its_hooks(hooks, script):
    names, idle = script(WATCHED["helper"]), lambda *_: None
    fused, before = opgen.fuse(names["f"], backend="numpy"), (sys.gettrace(), sys.getprofile())
    try:
        for hook in hooks:
            getattr(sys, f"set{hook}")(idle)
        for value in (2.0, 5.5):
            names["put"](value)
            np.testing.assert_allclose(fused(X), names["f"](X))
        assert is_kept(fused) == (len(hooks) == 1) and sys.gettrace() is idle
    finally:
        sys.settrace(before[0])
        sys.setprofile(before[1])


def test_a_closure_that_is_called_again_is_kept_although_its_like_were_not(traces):
    for scale in np.arange(12.0).tolist():
        fused = opgen.fuse(lambda x, scale=scale: x * scale, backend="numpy")
        np.testing.assert_array_equal(fused(X), X * scale)
    for _ in range(3):
        fused(X)
    assert len(traces) == 13


def test_a_value_that_stops_changing_gets_its_trace_kept(script, traces):
    names = script(WATCHED["global"])
    fused = opgen.fuse(names["f"], backend="numpy")
    for step in range(80):
        names["put"](float(min(step, 20)))
        np.testing.assert_array_equal(fused(X), names["f"](X))
    assert len(traces) < 60


@pytest.mark.parametrize(
    ("f", "arguments", "reason"),
    [
        (lambda x: x * os.getpid(), (), "`posix.getpid`"),
        (lambda x: x * np.arange(2), (), "makes an array"),
        (lambda x, _: x * 2, (object(),), "an object of type object"),
    ],
)
def test_show_says_why_a_function_is_traced_on_every_call(f, arguments, reason):
    first, second, *rest = opgen.show(f, X, *arguments).splitlines()
    assert first.endswith(": 1 launch") and second.startswith("// traffic")
    (note,) = (line for line in rest if line.startswith("// traced on every call: "))
    assert reason in note
