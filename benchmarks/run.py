"""Compare the package's throughput with plain Keras, PyTorch and scikit-learn. Run it on an otherwise idle machine."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pneumo_keras  # noqa: F401  # isort: skip  # before TensorFlow, so that the baselines use oneDNN too
import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from PIL import Image

from pneumo_keras import predict
from pneumo_keras.bundles.bundle import Bundle
from pneumo_keras.data import CLASSES, Dataset, load_dataset
from pneumo_keras.evaluation import build_prediction_table, score
from pneumo_keras.evaluation.bootstrap import RESAMPLE_COUNT, compute_bootstrap_scores
from pneumo_keras.processor import get_instruction_set, has_avx512
from pneumo_keras.storage.csv_io import read_csv, write_csv
from pneumo_keras.studies.discovery import find_study
from pneumo_keras.training import Job, detect_hardware, fit
from pneumo_keras.training.inference import convert_to_model_input
from pneumo_keras.training.input_pipeline import resolve_class_weights

Row = dict[str, Any]

GROUPS = ["files", "frozen", "training", "pipelines"]
AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "XLA_FLAGS": "--xla_cpu_max_isa=AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
EPOCH_COUNT = 4  # the first epoch traces and compiles, and is excluded from every throughput
TEST_IMAGE_COUNT = 624  # as in Kermany's test set
BASELINE_PREDICT_SCRIPT = """
import sys, pathlib, keras, numpy as np
model = keras.saving.load_model(sys.argv[1])
paths = sorted(path for path in pathlib.Path(sys.argv[2]).rglob("*") if path.suffix in (".jpeg", ".jpg", ".png"))
images = [np.asarray(keras.utils.load_img(path, "rgb", model.input_shape[1:3], "bilinear")) for path in paths]
probabilities = model.predict(np.stack(images), batch_size=32, verbose=0)
"""
BASELINE_EVALUATE_SCRIPT = f"""{BASELINE_PREDICT_SCRIPT}
from sklearn import metrics, utils
labels = np.array([path.parent.name.lower() == "pneumonia" for path in paths])
for _ in range({RESAMPLE_COUNT}):
    y_true, y_score = utils.resample(labels, probabilities[:, 0])
    metrics.accuracy_score(y_true, y_score > 0.5)
    metrics.recall_score(y_true, y_score > 0.5, average=None)
    metrics.roc_auc_score(y_true, y_score)
"""


def build_row(name: str, unit: str, throughput: float, baseline_throughput: float) -> Row:
    """Return a row of `benchmarks.csv`."""
    return {
        "name": name,
        "unit": unit,
        "ours": throughput,
        "baseline": baseline_throughput,
        "ratio": throughput / baseline_throughput,
        "cpu": get_instruction_set(),
    }


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_process_seconds(*arguments: object, repeat_count: int) -> float:
    """Return the shortest wall time of `repeat_count` runs of Python with `arguments`."""
    run_process = partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return min(measure_seconds(run_process) for _ in range(repeat_count))


def create_short_job(study_name: str, dataset: Dataset, image_size: int, batch_size: int, step_count: int) -> Job:
    """Return the study's first job, with `step_count` training batches and a quarter as many validation images."""
    study = find_study(study_name)
    definitions = study.load_definitions(image_size=image_size, batch_size=batch_size, epochs=EPOCH_COUNT)
    job = definitions["make_jobs"](dataset)[0]
    generator = np.random.RandomState(0)
    train_rows = generator.choice(job.split.train, step_count * batch_size)
    validation_rows = generator.choice(job.split.validation, len(train_rows) // 4)
    return replace(job, split=replace(job.split, train=train_rows, validation=validation_rows))


def measure_epoch_seconds(model: keras.Model, job: Job, batches: list[tf.data.Dataset], epochs: int) -> np.ndarray:
    """Return the duration of each epoch of `Model.fit` on the training and validation `batches`."""
    train_batches, validation_batches = batches
    augmentation = job.recipe.augmentation()
    train_batches = train_batches.map(lambda x, y: (augmentation(x, training=True), y), tf.data.AUTOTUNE)
    train_labels = job.dataset.manifest.label.to_numpy()[job.split.train]
    timestamps = [time.perf_counter()]
    timer = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: timestamps.append(time.perf_counter()))
    model.compile(keras.optimizers.Adam(), job.recipe.loss, metrics=["accuracy"])
    model.fit(
        train_batches.prefetch(tf.data.AUTOTUNE),
        validation_data=validation_batches.prefetch(tf.data.AUTOTUNE),
        epochs=epochs,
        class_weight=dict(enumerate(resolve_class_weights(True, train_labels))),
        callbacks=[timer],
        shuffle=False,
        verbose=0,
    )
    return np.diff(timestamps)


def measure_keras_throughput(job: Job, dtype_policy: str) -> float:
    """Time `Model.fit` on decoded images in memory, with the augmentation in a prefetching `tf.data` pipeline."""
    keras.config.set_dtype_policy(dtype_policy)
    model = job.build_model()
    keras.config.set_dtype_policy("float32")
    pixels = job.dataset.pixels(model.input_shape[1])
    labels = job.dataset.manifest.label.to_numpy()

    def create_batches(rows: np.ndarray) -> tf.data.Dataset:
        images = convert_to_model_input(model, pixels[rows])
        return tf.data.Dataset.from_tensor_slices((images, labels[rows])).batch(job.recipe.batch_size)

    batches = [create_batches(job.split.train), create_batches(job.split.validation)]
    return len(job.split.train) / np.median(measure_epoch_seconds(model, job, batches, EPOCH_COUNT)[1:])


def measure_training_baselines(job: Job, precision: str) -> dict[str, float]:
    """Return the throughput of plain Keras and, if it is installed, of PyTorch. Both may use `precision`."""
    dtype_policies = ["float32", "mixed_bfloat16"] if precision == "bfloat16" else ["float32"]
    throughputs = {"keras": max(measure_keras_throughput(job, policy) for policy in dtype_policies)}
    if find_spec("torch"):
        arguments = [job.name, job.build_model().input_shape[1], job.recipe.batch_size, precision]
        command = [sys.executable, Path(__file__).with_name("pytorch.py"), *map(str, arguments)]
        throughputs["pytorch"] = float(subprocess.run(command, check=True, capture_output=True).stdout)
    return throughputs


def benchmark_training(dataset: Dataset) -> Iterator[Row]:
    """Compare `fit` with the faster of the training baselines."""
    precision = detect_hardware().precision
    for study_name, image_size, batch_size, step_count in (
        ("robust-cnn", Bundle().image_size, 32, 8),
        ("small-cnn", 224, 32, 6),
        ("small-cnn", 64, 64, 12),  # the CPU kernels were not tuned for this size or the next
        ("small-cnn", 384, 8, 6),
    ):
        job = create_short_job(study_name, dataset, image_size, batch_size, step_count)
        throughput = len(job.split.train) / fit(job).history.seconds[1:].median()
        baselines = measure_training_baselines(job, precision)
        name = f"{study_name} training ({precision}; {image_size} px; batch {batch_size})"
        yield build_row(name, "images/s", throughput, max(baselines.values())) | baselines


def benchmark_frozen_backbones(dataset: Dataset) -> Iterator[Row]:
    """Compare a complete run from a cold cache with `Model.fit` through the backbone on 64 images."""
    for study_name, image_count, parameters in (
        ("densenet", 1024, {"epochs": 50}),
        ("efficientnet", 448, {"epochs": 30, "views": 6}),
    ):
        definitions = find_study(study_name).load_definitions(image_size=224, **parameters)
        sample = dataset.subset(np.resize(np.random.RandomState(0).permutation(len(dataset)), image_count))
        job = next(job for job in definitions["make_jobs"](sample) if job.split.name == "random")
        sample.pixels()  # decoding is not timed
        throughput = job.recipe.epochs * len(job.split.train) / measure_seconds(partial(fit, job))

        augmentation = definitions.get("build_augmentation", keras.layers.RandomFlip)
        baseline_job = replace(
            job,
            split=replace(job.split, train=job.split.train[:64], validation=job.split.validation[:8]),
            recipe=replace(job.recipe, views=(), augmentation=augmentation),
        )
        baseline_throughput = measure_keras_throughput(baseline_job, "float32")
        yield build_row(f"{job.name} cold run ({image_count} images)", "images/s", throughput, baseline_throughput)


def benchmark_prediction(dataset: Dataset) -> Iterator[Row]:
    """Compare `predict` and `evaluate` with Keras scripts as separate processes, and `predict` in this process."""
    pneumo = Path(sys.executable).with_name("pneumo")
    script_arguments = [Bundle().directory / "model.keras", dataset.root]
    count = len(dataset)
    predict_name = f"predict {count} files {dataset.manifest.width.median():.0f} px wide"

    seconds = measure_process_seconds(pneumo, "predict", dataset.paths[0], repeat_count=5)
    baseline_seconds = measure_process_seconds("-c", "import keras", repeat_count=3)
    name = "predict one image (whole process; against import keras)"
    yield build_row(name, "runs/min", 60 / seconds, 60 / baseline_seconds)

    seconds = measure_process_seconds(pneumo, "predict", dataset.root, repeat_count=2)
    baseline_seconds = measure_process_seconds("-c", BASELINE_PREDICT_SCRIPT, *script_arguments, repeat_count=2)
    yield build_row(f"{predict_name} (whole process)", "images/s", count / seconds, count / baseline_seconds)

    with tempfile.TemporaryDirectory() as output_directory:
        options = ["--data", dataset.root, "--out", output_directory]
        seconds = measure_process_seconds(pneumo, "evaluate", *options, repeat_count=1)
    baseline_seconds = measure_process_seconds("-c", BASELINE_EVALUATE_SCRIPT, *script_arguments, repeat_count=1)
    yield build_row(f"evaluate {count} files (whole process)", "images/s", count / seconds, count / baseline_seconds)

    sys.argv[1:] = map(str, script_arguments)
    seconds = measure_seconds(lambda: predict(dataset.root))
    baseline_seconds = measure_seconds(lambda: exec(BASELINE_PREDICT_SCRIPT, {}))
    yield build_row(f"{predict_name} (from Python)", "images/s", count / seconds, count / baseline_seconds)


def benchmark_decoding(dataset: Dataset) -> Row:
    """Compare decoding to 224 px with `load_img`. The package also hashes each file and writes the cache."""
    baseline_seconds = measure_seconds(
        lambda: [np.asarray(keras.utils.load_img(path, "grayscale", (224, 224), "bilinear")) for path in dataset.paths]
    )
    seconds = measure_seconds(lambda: load_dataset(dataset.root).pixels(224))
    name = f"decoding ({dataset.manifest.width.median():.0f} px wide)"
    return build_row(name, "images/s", len(dataset) / seconds, len(dataset) / baseline_seconds)


def benchmark_bootstrap(dataset: Dataset) -> Row:
    """Compare the bootstrap of all metrics with a loop over scikit-learn's metrics on 30 resamples."""
    manifest = dataset.manifest.sample(min(TEST_IMAGE_COUNT, len(dataset)), random_state=0)
    probabilities = np.random.RandomState(0).rand(len(manifest))
    predictions = build_prediction_table(manifest, probabilities, model="", split="", seed=0, subset="")
    metrics = compute_bootstrap_scores(predictions[::-1]).columns  # reversed, so that the timed call is a cache miss
    resamples = [predictions.sample(frac=1, replace=True, random_state=seed) for seed in range(30)]
    baseline_seconds = measure_seconds(lambda: [score(rows, metric) for rows in resamples for metric in metrics])
    seconds = measure_seconds(lambda: compute_bootstrap_scores(predictions))
    return build_row("bootstrap intervals", "resamples/s", RESAMPLE_COUNT / seconds, len(resamples) / baseline_seconds)


def load_with_keras(directory: Path, **options: Any) -> Any:
    """Call `image_dataset_from_directory` as the small CNN's repository does."""
    return keras.utils.image_dataset_from_directory(
        directory, label_mode="binary", image_size=(224, 224), batch_size=32, seed=123, verbose=False, **options
    )


def benchmark_small_cnn_from_files(data: str) -> Iterator[Row]:
    """Compare two epochs of the small CNN from its JPEG files with the same recipe in stock Keras."""
    start_time = time.perf_counter()
    job = find_study("small-cnn").build_jobs(data=data, epochs=2)[0]
    later_seconds = fit(job).history.seconds[1]
    total_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    batches = load_with_keras(job.dataset.root / "train", validation_split=0.2, subset="both")
    _, baseline_later_seconds = measure_epoch_seconds(job.build_model(), job, batches, epochs=2)
    baseline_total_seconds = time.perf_counter() - start_time

    count = len(job.split.train)
    name = f"small-cnn from {count} JPEG files"
    baseline_throughput = 2 * count / baseline_total_seconds
    yield build_row(f"{name} (first two epochs)", "images/s", 2 * count / total_seconds, baseline_throughput)
    yield build_row(f"{name} (a later epoch)", "images/s", count / later_seconds, count / baseline_later_seconds)


def benchmark_tf_dataset(dataset: Dataset) -> Row:
    """Compare an epoch of `to_tf_dataset` on cached pixels with one of `image_dataset_from_directory`."""
    rows = np.flatnonzero(dataset.manifest.folder == "train")

    def measure_throughput(batches: tf.data.Dataset) -> float:
        return len(rows) / measure_seconds(lambda: sum(1 for _ in batches))

    throughput = measure_throughput(dataset.with_resize("bilinear").to_tf_dataset(rows, shuffle=True))
    baseline_throughput = measure_throughput(load_with_keras(dataset.root / "train"))
    return build_row(
        f"to_tf_dataset epoch ({len(rows)} JPEG files; cached)", "images/s", throughput, baseline_throughput
    )


def write_upscaled_dataset(dataset: Dataset, directory: Path) -> Dataset:
    """Write a sample of `dataset` at the size of an original radiograph, and load it."""
    for row in np.random.RandomState(0).permutation(len(dataset))[:TEST_IMAGE_COUNT]:
        path = directory / CLASSES[dataset.manifest.label[row]] / f"{row}.jpeg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(dataset.pixels()[row]).resize((1300, 950)).save(path, quality=95)
    return load_dataset(directory)


def run_benchmarks(groups: list[str], data: str | None, originals: str | None) -> Iterator[Row]:
    """Run the benchmarks of `groups`, starting with an empty cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["PNEUMO_CACHE"] = cache_directory
        dataset = load_dataset("demo")
        if "files" in groups:
            if originals:
                full_size_dataset = load_dataset(originals)
            else:
                full_size_dataset = write_upscaled_dataset(dataset, Path(cache_directory, "upscaled"))
            yield benchmark_decoding(full_size_dataset)
            yield from benchmark_prediction(full_size_dataset)
            yield benchmark_bootstrap(dataset)
        if "frozen" in groups:
            yield from benchmark_frozen_backbones(dataset)
        if "training" in groups:
            yield from benchmark_training(dataset)
        if "pipelines" in groups and data:
            yield from benchmark_small_cnn_from_files(data)
            yield benchmark_tf_dataset(load_dataset(data))


def main() -> None:
    """Run the selected benchmarks, and update their rows for this instruction set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Kermany's full-size dataset, without which the pipelines group is skipped")
    parser.add_argument("--originals", help="a directory of full-size files (default: upscaled synthetic images)")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="update only these groups")
    parser.add_argument("--out", type=Path, default=Path("reports/benchmarks.csv"))
    arguments = parser.parse_args()

    rows = []
    for row in run_benchmarks(arguments.only, arguments.data, arguments.originals):
        print(f"{row['name']}: {row['ours']:.1f} {row['unit']}, baseline {row['baseline']:.1f}")
        rows.append(row)
    table = pd.DataFrame(rows).round({"ours": 1, "baseline": 1, "ratio": 2, "keras": 1, "pytorch": 1})
    print(table.to_string(index=False))
    if arguments.out.exists():
        table = pd.concat([read_csv(arguments.out), table]).drop_duplicates(["name", "cpu"], keep="last")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    write_csv(table, arguments.out)

    if has_avx512() and "training" in arguments.only:  # in a new process, since libraries read these settings on import
        command = [sys.executable, __file__, "--only", "training", "--out", arguments.out]
        subprocess.run(command, env=os.environ | AVX2_ENVIRONMENT, check=True)


if __name__ == "__main__":
    main()
