"""Convert any Python or Keras object to JSON-compatible values that change whenever its behavior may.

Library code is described by its name and version, and user code by its bytecode and the values that it uses.
Descriptions are comparable only within one environment. An object that cannot be inspected gets a new description
every time.
"""

import hashlib
import inspect
import random
import sys
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import keras
import numpy as np
import pandas as pd

from pneumo_keras.data import Dataset
from pneumo_keras.storage.hashing import compute_hash
from pneumo_keras.training.bytecode import describe_function
from pneumo_keras.training.model_graph import describe_topology, get_functional_model, get_optimizer_settings

KERAS_PACKAGES = {"keras", "keras_cv", "keras_hub"}
VERSIONED_PACKAGES = {*KERAS_PACKAGES, "tensorflow", "jax", "numpy", "scipy", "pandas", "sklearn", "skimage", "PIL"}
STATEFUL_CLASSES = (keras.Layer, keras.Metric, keras.Optimizer)
MAX_VISITS = 20  # per function or class: the number of paths through a call graph can be exponential
MIN_HASHED_ARRAY_SIZE = 100
GLOBAL_GENERATORS = (np.random.mtrand._rand, random.random.__self__)  # type: ignore[attr-defined]


def describe(value: Any, user_code: Counter[Any] | None = None) -> Any:
    """Return the description of `value`. `user_code` collects the user's functions and classes that it reaches."""
    visit_counts = Counter() if user_code is None else user_code

    def describe_value(value: Any, ancestor_ids: tuple[int, ...]) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return value
        if id(value) in ancestor_ids:
            return "cycle"
        if isinstance(value, FunctionType | type) and _is_user_code(value):
            visit_counts[value] += 1
            if visit_counts[value] > MAX_VISITS:
                return ["repeated", list(visit_counts).index(value)]
        ancestor_ids = (*ancestor_ids, id(value))
        if isinstance(value, list | tuple):
            return [describe_value(item, ancestor_ids) for item in value]
        if isinstance(value, Mapping):
            return [describe_value(item, ancestor_ids) for item in value.items()]
        if isinstance(value, set | frozenset):
            return sorted((describe_value(item, ancestor_ids) for item in value), key=repr)
        return describe_value(_get_components(value), ancestor_ids)

    return describe_value(value, ())


def _get_components(value: Any) -> Any:
    """Return the direct components of `value`, which `describe` visits recursively."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if value is Ellipsis or isinstance(value, complex):
        return repr(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, cached_property):
        return value.func
    # `isroutine` accepts any object that can bind as a method. One without a name is described by its state below.
    is_routine = inspect.isroutine(value) and hasattr(value, "__name__")
    if inspect.ismodule(value) or inspect.isclass(value) or is_routine or isinstance(value, np.ufunc):
        return _get_code_components(value)
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, Dataset):
        return value.fingerprint
    if isinstance(value, pd.DataFrame | pd.Series):
        return value.to_csv()
    if isinstance(value, keras.Variable) or hasattr(value, "__array__"):
        try:
            array = np.asarray(value)
        except Exception:  # such as the handle inside a tf.data.Dataset
            return uuid.uuid4().hex
        if array.size < MIN_HASHED_ARRAY_SIZE or array.dtype == object:
            return array.tolist()
        return [array.shape, array.tobytes()]
    if any(base.__module__.partition(".")[0] in KERAS_PACKAGES for base in type(value).__mro__):
        return _get_keras_components(value)
    if hasattr(value, "__wrapped__"):  # such as a function under tf.function
        return value.__wrapped__
    try:
        pickled_state = value.__reduce_ex__(4)
    except Exception:
        return uuid.uuid4().hex
    return [list(part) if isinstance(part, Iterator) else part for part in pickled_state]


def _get_code_components(code: Any) -> Any:
    """Return the components of a module, class or function."""
    owner = getattr(code, "__self__", None)
    if any(owner is generator for generator in GLOBAL_GENERATORS):  # as in np.random.uniform, which `fit` seeds
        return [type(owner).__name__, code.__name__]
    if owner is not None and not inspect.ismodule(owner):
        return [code.__func__ if isinstance(code, MethodType) else code.__name__, owner]
    if not isinstance(code, FunctionType) and not inspect.ismodule(code) and hasattr(code, "__wrapped__"):
        return code.__wrapped__  # a static method, or a function under functools.cache
    module_name = code.__name__ if inspect.ismodule(code) else getattr(code, "__module__", None) or "builtins"
    name = getattr(code, "__qualname__", getattr(code, "__name__", ""))
    if library := _identify_library(module_name):
        is_closure = isinstance(code, FunctionType) and "<locals>" in name
        return [library, name, [cell.cell_contents for cell in code.__closure__ or ()] if is_closure else []]
    if isinstance(code, FunctionType):
        return describe_function(code)
    if inspect.ismodule(code) or inspect.isclass(code):
        return [sorted(_get_members(code).items()), getattr(code, "__bases__", None)]
    return uuid.uuid4().hex


def _get_members(code: Any) -> dict[str, Any]:
    """Return the members of a module or class, without those that Python generates."""
    members: dict[str, Any] = {}
    for name, member in vars(code).items():
        if name in ("__annotate__", "__annotate_func__", "__replace__"):
            continue
        if isinstance(member, FunctionType):
            qualified_name = getattr(inspect.unwrap(member), "__code__", member.__code__).co_qualname
            if "__create_fn__" not in qualified_name:  # generated by @dataclass
                members[name] = member
        elif not name.startswith(("__", "_abc_")):
            members[name] = member
    if is_dataclass(code):
        members["fields"] = [[field.name, field.default, field.default_factory] for field in fields(code)]
    return members


def _is_user_code(code: FunctionType | type) -> bool:
    """Return whether `code` is from neither the standard library, this package nor one of `VERSIONED_PACKAGES`."""
    module_name = code.__module__ or "__main__"
    package_name = module_name.partition(".")[0]
    return package_name not in {*VERSIONED_PACKAGES, "pneumo_keras"} and not _is_standard_library(package_name)


@cache
def _is_standard_library(package_name: str) -> bool:
    if package_name == "__main__" or package_name not in sys.stdlib_module_names:
        return False
    # A local module may shadow a standard one. Either path may pass through a symbolic link, as in Homebrew's Python.
    path = getattr(sys.modules.get(package_name), "__file__", None)
    return not path or Path(path).resolve().is_relative_to(Path(inspect.__file__).resolve().parent)


@cache
def _identify_library(module_name: str) -> str | None:
    """Return a string that identifies an installed module's code, or None for a local module or a notebook."""
    package_name = module_name.partition(".")[0]
    package = sys.modules.get(package_name)
    if package_name == "__main__":  # a notebook's cells, even if an installed program runs them
        return None
    if package_name == "pneumo_keras":  # `TRAINER_VERSION` is its version
        return package_name
    if package_name in VERSIONED_PACKAGES:
        return f"{module_name} {getattr(package, '__version__', '')}"
    if _is_standard_library(package_name):
        return module_name
    path = Path(getattr(package, "__file__", None) or "")
    if {"site-packages", "dist-packages"} & set(path.parts):  # it may be reinstalled under the same version
        source_paths = sorted(path.parent.rglob("*.py")) if path.name == "__init__.py" else [path]
        return module_name + compute_hash(describe([source_path.read_bytes() for source_path in source_paths]))
    return None


def _get_keras_components(value: Any) -> Any:
    if isinstance(value, keras.random.SeedGenerator):  # its state is a variable, which the cache key hashes
        return "seed generator"
    if isinstance(value, keras.DTypePolicy):
        return value.name
    if type(value) is keras.Sequential:
        return get_functional_model(value) or value.layers
    if isinstance(value, keras.Model) and get_functional_model(value):
        return describe_topology(value)

    attributes = vars(value)
    is_custom = _is_user_code(type(value))
    settings = _get_config(value, is_custom)
    keras_class: type = type(value)
    for name in attributes.keys() - _list_base_attributes(keras_class):
        attribute = attributes[name]
        # A layer's variables are hashed separately. Those of a metric or optimizer hold the state of one run.
        is_state = isinstance(attribute, keras.Variable) and isinstance(value, STATEFUL_CLASSES)
        if is_state or name.startswith(("_self_", "_obj_reference")):
            continue
        is_user_function = isinstance(attribute, FunctionType) and _is_user_code(attribute)
        if is_custom or is_user_function or not hasattr(value, "get_config"):
            settings[name] = attribute
    frozen_indices = [index for index, weight in enumerate(getattr(value, "weights", ())) if not weight.trainable]
    return [type(value), sorted(settings.items()), frozen_indices]


def _get_config(value: Any, is_custom: bool) -> dict[str, Any]:
    """Return `value.get_config()` without the name, which Keras numbers per process, and with live objects."""
    if is_custom and isinstance(value, keras.Layer):  # its attributes hold the rest, and its config may be incomplete
        return {"dtype": value.dtype_policy, "activity_regularizer": value.activity_regularizer}
    config: dict[str, Any] = {}
    if isinstance(value, keras.Optimizer):
        config, patterns = get_optimizer_settings(value)
        config["excluded_names"] = sorted("|".join(patterns).split("|"))  # Keras joins them in the order of a set
    else:
        with suppress(AttributeError, NotImplementedError):
            config = value.get_config()
    attributes = vars(value)
    settings = {}
    for name, setting in config.items():
        # A serialized function or nested object holds file names and generated names.
        private_name = "_dtype_policy" if name == "dtype" else f"_{name}"
        attribute = attributes.get(name, attributes.get(private_name))
        is_serialized = callable(attribute) or (isinstance(setting, dict) and attribute is not None)
        settings[name] = attribute if is_serialized else setting
    settings.pop("name", None)
    return settings


@cache
def _list_base_attributes(keras_class: type) -> set[str]:
    """Return the attributes that Keras's base class puts on every instance of `keras_class`."""
    for base in (keras.Model, keras.Layer, keras.Metric):
        if issubclass(keras_class, base):
            return {*vars(base(name="base")), "build", "quantize", "update_state"}
    if issubclass(keras_class, keras.Optimizer):
        base_optimizer = keras.Optimizer(learning_rate=0.1, name="base")
        base_optimizer.exclude_from_weight_decay()
        return set(vars(base_optimizer))
    return {"name", "_model", "params"}
