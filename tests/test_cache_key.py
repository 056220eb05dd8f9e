"""The cache key changes whenever the result may, and survives restarting the kernel."""

import hashlib
import importlib
import linecache
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from textwrap import dedent, indent

import keras
import numpy as np
import pytest
from keras import layers
from tiny import build_classifier, create_conv_block, create_frozen_job, create_tiny_job

from pneumo_keras.training import Hardware, fit
from pneumo_keras.training.cache_key import compute_cache_key, hash_weights
from pneumo_keras.training.description import _identify_library, describe


def compute_key(job):
    return compute_cache_key(job, *job.build())


def create_custom_layer(factor, use_power=False):
    """Create an instance of one of two classes that have the same name and differ only in `call`."""

    class Scale(keras.Layer):
        if use_power:

            def call(self, x):
                return x**factor
        else:

            def call(self, x):
                return x * factor

    return Scale()


class PowerLoss(keras.losses.Loss):
    def __init__(self, power):
        super().__init__()
        self._power = power  # not in the inherited config

    def call(self, y_true, y_pred):
        return abs(y_true - y_pred) ** self._power


def create_distinct_jobs():
    job = create_tiny_job()

    def replace_manifest_value(column, value):
        manifest = job.dataset.manifest.copy()
        manifest.loc[job.split.train[0], column] = value
        return replace(job, dataset=replace(job.dataset, manifest=manifest))

    def append_layer(create_layer):
        return create_tiny_job(lambda: build_classifier(*create_conv_block(), create_layer()))

    return [
        job,
        create_tiny_job(seed=1),
        replace(job, split=replace(job.split, seed=1)),
        replace(job, hardware=Hardware()),
        replace_manifest_value("sha256", "other"),
        replace_manifest_value("label", 1),
        create_tiny_job(lambda: build_classifier(*create_conv_block(dropout=0.3))),
        create_tiny_job(lambda: build_classifier(*create_conv_block(), shape=(18, 18, 3))),
        append_layer(lambda: layers.Activation("relu", name="relu")),
        append_layer(lambda: layers.Activation("tanh", name="tanh")),
        append_layer(lambda: layers.Activation("tanh", dtype="mixed_float16")),
        append_layer(lambda: layers.Activation("tanh", dtype="mixed_bfloat16")),
        append_layer(lambda: layers.Activation(lambda x: x * 2)),
        append_layer(lambda: layers.Activation(lambda x: x * 3)),
        append_layer(lambda: layers.Lambda(lambda x: x * 2)),
        append_layer(lambda: layers.Lambda(lambda x: x + 2)),
        append_layer(lambda: create_custom_layer(2)),
        append_layer(lambda: create_custom_layer(3)),
        append_layer(lambda: create_custom_layer(2, use_power=True)),
        create_tiny_job(epochs=2),
        create_tiny_job(optimizer=lambda steps: keras.optimizers.Adam(1 / steps)),
        create_tiny_job(optimizer=lambda steps: keras.optimizers.Adam(2 / steps)),
        create_tiny_job(callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1)]),
        create_tiny_job(callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 2)]),
        create_tiny_job(batch_size=16),
        create_tiny_job(class_weights=True),
        create_tiny_job(class_weights={0: 1, 1: 5}),
        create_tiny_job(class_weights={0: 5, 1: 1}),
        create_tiny_job(metrics=[keras.metrics.AUC()]),
        create_tiny_job(metrics=[keras.metrics.AUC(name="area")]),
        create_tiny_job(metrics=[keras.metrics.AUC(curve="PR")]),
        create_tiny_job(callbacks=[keras.callbacks.CSVLogger("log.csv")]),
        create_tiny_job(callbacks=[keras.callbacks.CSVLogger("log.csv", separator=";")]),
        create_tiny_job(loss="mse"),
        create_tiny_job(loss=PowerLoss(2)),
        create_tiny_job(loss=PowerLoss(3)),
        create_tiny_job(loss=PowerLoss(keras.Variable(2.0))),
        create_tiny_job(loss=PowerLoss(keras.Variable(3.0))),
        create_tiny_job(loss=partial(keras.losses.huber, delta=0.1)),
        create_tiny_job(loss=partial(keras.losses.huber, delta=0.2)),
        create_tiny_job(loss=keras.losses.BinaryCrossentropy(label_smoothing=0.1)),
        create_tiny_job(loss=keras.losses.BinaryCrossentropy(label_smoothing=0.2)),
        create_tiny_job(optimizer=keras.optimizers.Adam(1e-3)),
        create_tiny_job(optimizer=keras.optimizers.AdamW(1e-3)),
        create_tiny_job(augmentation=lambda: layers.RandomRotation(0.1)),
        create_tiny_job(augmentation=lambda: layers.RandomRotation(0.2)),
        create_tiny_job(callbacks=[keras.callbacks.EarlyStopping(patience=1)]),
        create_tiny_job(callbacks=[keras.callbacks.EarlyStopping(patience=2)]),
        create_tiny_job(callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.1)]),
        create_tiny_job(callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.2)]),
    ]


@pytest.mark.slow
def test_keys_are_unique_and_stable_when_jobs_are_rebuilt():
    keys = [compute_key(job) for job in create_distinct_jobs()]
    assert [keys.index(key) for key in keys] == list(range(len(keys)))
    assert [compute_key(job) for job in create_distinct_jobs()] == keys


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    """Return a function that imports source text as the module `study`, next to `helper.py` and `factor.txt`.

    Its `factor` is written to both files and replaces FACTOR in the source. It also sets the width of INDENT.
    """
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_source(source, factor=1):
        source = dedent(source).replace("FACTOR", str(factor)).replace("INDENT", "    " * (factor - 1))
        (tmp_path / "study.py").write_text(f"import dataclasses, functools, keras, os, pathlib\n{source}")
        (tmp_path / "helper.py").write_text(f"SCALE = {factor}\ndef scale(x): return x * SCALE\n")
        (tmp_path / "factor.txt").write_text(str(factor))
        for name in ("helper", "study"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        linecache.clearcache()
        return importlib.import_module("study")

    return import_source


def format_layer_source(output, *, prelude="", members=""):
    """Return the source of a class `UserLayer` with `members`, whose `call` returns the expression `output`."""
    body = f"{members}\ndef call(self, x): return {output}"
    return f"{prelude}\nclass UserLayer(keras.Layer):\n{indent(body, '    ')}"


# In each source, `UserLayer` depends on the factor through a different language feature.
LAYER_SOURCES = {
    "module function": format_layer_source("helper.scale(x)", prelude="import helper"),
    "module constant": format_layer_source("x * alias.SCALE", prelude="import helper as alias"),
    "module getattr": format_layer_source("x * getattr(helper, 'SCALE')", prelude="import helper"),
    "imported function": format_layer_source("scale(x)", prelude="from helper import scale"),
    "import in method": """
        class UserLayer(keras.Layer):
            def call(self, x):
                from helper import scale
                return scale(x)""",
    "static method": format_layer_source("x * self.factor()", members="@staticmethod\ndef factor(): return FACTOR"),
    "class method": format_layer_source("x * self.factor()", members="@classmethod\ndef factor(cls): return FACTOR"),
    "property": format_layer_source("x * self.factor", members="@property\ndef factor(self): return FACTOR"),
    "cached property": format_layer_source(
        "x * self.factor", members="@functools.cached_property\ndef factor(self): return FACTOR"
    ),
    "partial": format_layer_source(
        "scale(x)", prelude="def multiply(x, y): return x * y\nscale = functools.partial(multiply, y=FACTOR)"
    ),
    "partial method": format_layer_source(
        "self.scale(x)",
        members="def multiply(self, x, y): return x * y\nscale = functools.partialmethod(multiply, y=FACTOR)",
    ),
    "descriptor": """
        class Constant:
            def __init__(self, value): self.value = value
            def __get__(self, *_): return self.value
        class UserLayer(keras.Layer):
            factor = Constant(FACTOR)
            def call(self, x): return x * self.factor""",
    "class attribute": format_layer_source("x * self.settings['factor']", members="settings = {'factor': FACTOR}"),
    "inner class": format_layer_source("x * self.Settings.factor", members="class Settings: factor = FACTOR"),
    "base class": """
        class Base(keras.Layer):
            def call(self, x): return x * FACTOR
        class UserLayer(Base): pass""",
    "cached function": format_layer_source("x * factor()", prelude="@functools.cache\ndef factor(): return FACTOR"),
    "default argument": format_layer_source("x * factor()", prelude="def factor(value=FACTOR): return value"),
    "dataclass instance": format_layer_source(
        "x * settings.factor",
        prelude="@dataclasses.dataclass(slots=True)\nclass Settings: factor: float\nsettings = Settings(FACTOR)",
    ),
    "dataclass default": format_layer_source(
        "x * Settings().factor", prelude="@dataclasses.dataclass(slots=True)\nclass Settings: factor: float = FACTOR"
    ),
    "private attribute": """
        class Scale(keras.Layer):
            def __init__(self, factor):
                super().__init__()
                self._factors = [factor]
            def call(self, x): return x * self._factors[0]
        def UserLayer(): return Scale(FACTOR)""",
    "second lambda on a line": format_layer_source("scale(x)", prelude="_, scale = lambda x: x, lambda x: x * FACTOR"),
    "indentation": """
        class UserLayer(keras.Layer):
            def call(self, x):
                if x is None:
                    x = 1
                INDENTx = x * 2
                return x""",
    "file": format_layer_source("x * float(open('factor.txt').read())"),
}


@pytest.mark.parametrize("source", LAYER_SOURCES.values(), ids=LAYER_SOURCES)
def test_user_code_edit_changes_key(import_source, source):
    def compute_key_with(factor):
        return compute_key(create_tiny_job(augmentation=import_source(source, factor).UserLayer))

    first, repeated, edited = map(compute_key_with, (1, 1, 2))
    assert first == repeated
    assert first != edited


def test_description_uses_imported_code_instead_of_source_file(import_source, tmp_path):
    source = format_layer_source("x * FACTOR")
    edited_description = describe(import_source(source, factor=2).UserLayer)
    imported_class = import_source(source, factor=1).UserLayer
    source_path = tmp_path / "study.py"
    source_path.write_text(source_path.read_text().replace("* 1", "* 2"))
    linecache.clearcache()
    assert describe(imported_class) != edited_description


@pytest.mark.parametrize(
    ("expression", "is_input"),
    [
        ("open('factor.txt', 'a')", False),
        ("PATH.open('a')", False),
        ("PATH.write_text('')", False),
        ("pathlib.Path('factor.txt').open('a')", False),
        ("pathlib.Path('factor.txt').open(mode='wb')", False),
        ("pathlib.Path('factor.txt').write_bytes(b'')", False),
        ("PATH.open()", True),
        ("pathlib.Path('factor.txt').open('r')", True),
        ("pathlib.Path('factor.txt').read_text()", True),
        ("load('factor.txt')['w']", True),
        ("load('factor.txt').w", True),
    ],
)
def test_description_depends_on_input_files_but_not_output_files(import_source, expression, is_input):
    source = f"PATH = pathlib.Path('factor.txt')\ndef function(load): return {expression}"
    first = describe(import_source(source, factor=1).function)
    second = describe(import_source(source, factor=2).function)
    assert (first != second) == is_input


def test_description_ignores_comments_formatting_and_variable_names(import_source):
    original = """
        import numpy as np
        class UserLayer(keras.Layer):
            def call(self, x):
                low = 0; y = keras.ops.clip(x, low, x); return np.flip(y)"""
    reformatted = '''
        import numpy

        class UserLayer(keras.Layer):
            """A class docstring."""

            built: bool

            def call(self, x: object) -> object:
                """A method docstring."""
                minimum = 0
                clipped = keras.ops.clip(  # a comment
                    x,
                    minimum,
                    x,
                )
                return numpy.flip(clipped)'''
    assert describe(import_source(original).UserLayer) == describe(import_source(reformatted).UserLayer)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("return a - b", "return b - a"),
        ("return lambda: a", "return lambda: b"),
        ("try:\n  a()\n  b()\n except OSError: pass", "a()\n try: b()\n except OSError: pass"),
        ("return a * 1", "return a * 1.0"),
        ("return a(x=b)", "return a(y=b)"),
        ("return a[1:]", "return a[2:]"),
    ],
)
def test_similar_functions_have_different_descriptions(import_source, first, second):
    descriptions = [repr(describe(import_source(f"def f(a, b):\n {body}").f)) for body in (first, second)]
    assert descriptions[0] != descriptions[1]


# The path is computed, so that only the probe batch can detect the file.
READ_FACTOR = "float(pathlib.Path(os.path.join('.', f'{STEM}.' + 'txt')).read_text())"
FILE_READER_SOURCES = {
    "in build": format_layer_source("x * self.factor", members=f"def build(self, shape): self.factor = {READ_FACTOR}"),
    "in call": format_layer_source(f"x * {READ_FACTOR}"),
    "in training only": (
        "class UserLayer(keras.Layer):\n"
        f"    def call(self, x, training=False): return x * {READ_FACTOR} if training else x"
    ),
    "with no effect on the probe": format_layer_source(f"keras.ops.minimum(x, 1000 * {READ_FACTOR})"),
    "once": format_layer_source("x * factor()", prelude=f"@functools.cache\ndef factor(): return {READ_FACTOR}"),
    "through TensorFlow": format_layer_source(
        "x * tf.strings.to_number(tf.io.read_file(STEM + '.txt'))", prelude="import tensorflow as tf"
    ),
    "in a Lambda": f"def UserLayer(): return keras.layers.Lambda(lambda x: x * {READ_FACTOR}, lambda shape: shape)",
}


@pytest.mark.parametrize("location", ["augmentation", "model"])
@pytest.mark.parametrize("source", FILE_READER_SOURCES.values(), ids=FILE_READER_SOURCES)
def test_file_read_by_layer_changes_key(import_source, source, location):
    def compute_key_with(factor):
        layer_class = import_source(f"STEM = 'factor'\n{source}", factor).UserLayer
        if location == "model":
            return compute_key(create_tiny_job(lambda: build_classifier(layer_class())))
        return compute_key(create_tiny_job(build_classifier, augmentation=layer_class))

    first, repeated, edited = map(compute_key_with, (1, 1, 2))
    assert first == repeated
    assert first != edited


@pytest.mark.slow
def test_file_read_by_view_invalidates_feature_cache(import_source, cold_cache):
    job = create_frozen_job()
    for factor in (1, 2):
        view = import_source(f"STEM = 'factor'\ndef view(x): return x / {READ_FACTOR}", factor).view
        fit(replace(job, recipe=replace(job.recipe, views=[view])))
    assert len(list(cold_cache.glob("features/*.npy"))) == 3  # the original images, and one view for each factor


def test_key_is_stable_for_layer_with_unseeded_randomness(import_source):
    source = format_layer_source("x * np.random.default_rng().uniform()", prelude="import numpy as np")
    job = create_tiny_job(build_classifier, augmentation=import_source(source).UserLayer)
    assert compute_key(job) == compute_key(job)


def test_computing_key_does_not_update_shared_layer():
    batch_norm = layers.BatchNormalization()
    compute_key(create_tiny_job(lambda: build_classifier(batch_norm, create_custom_layer(2))))
    assert not np.any(batch_norm.moving_mean.numpy())


@pytest.mark.slow
def test_key_is_independent_of_process_line_numbers_and_python_symlink(tmp_path):
    script = """
from pneumo_keras.studies import find_study
from pneumo_keras.training.cache_key import compute_cache_key
for name in ("robust-cnn", "efficientnet"):
    job = find_study(name).build_jobs()[0]
    print(compute_cache_key(job, *job.build()))"""
    (tmp_path / "python").symlink_to(sys.base_prefix)
    prelude = f"import sys\nsys.base_prefix = sys.base_exec_prefix = {str(tmp_path / 'python')!r}\n"
    keys = [
        subprocess.check_output([sys.executable, "-c", source], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for source, seed in ((script, "1"), (prelude + script, "2"))
    ]
    assert len(set(keys[0].split())) == 2
    assert keys[0] == keys[1]


def test_description_covers_leaf_of_call_graph_with_exponentially_many_paths():
    def describe_call_graph(leaf_value):
        source = f"def a40(): return {leaf_value}\ndef b40(): return 0\n"
        for depth in range(40):  # 2 ** 40 paths
            source += f"def a{depth}(): return a{depth + 1}() + b{depth + 1}()\n"
            source += f"def b{depth}(): return a{depth + 1}() - b{depth + 1}()\n"
        namespace = {"__name__": "user_module"}
        exec(source, namespace)
        return describe(namespace["a0"])

    first, repeated, edited = map(describe_call_graph, (1, 1, 2))
    assert first == repeated
    assert first != edited


def test_main_module_is_user_code_when_its_file_is_in_site_packages(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", keras.__file__, raising=False)  # as under `python -m`
    _identify_library.cache_clear()
    first, second = (eval(f"lambda x: x * {factor}", {"__name__": "__main__"}) for factor in (1, 2))
    assert describe(first) != describe(second)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", ()), ("float32", (0,)), ("float32", (2, 3)), ("bfloat16", (2, 3)), ("bool", (2,))]
)
def test_weight_hash_is_the_checksum_of_the_current_values(dtype, shape):
    variable = keras.Variable("zeros", shape, dtype, trainable=False)
    assert hash_weights([variable]) == hashlib.sha256(np.asarray(variable).tobytes()).hexdigest()
    variable.assign(keras.ops.ones(shape, dtype))
    assert hash_weights([variable]) == hashlib.sha256(np.asarray(variable).tobytes()).hexdigest()
