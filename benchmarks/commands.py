"""Time commands and notebooks with a cold and a warm cache, on up to ten times as many images as Kermany's dataset.

Run it on an otherwise idle machine.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil

from pneumo_keras import new, train
from pneumo_keras.commands.notebooks import copy_notebooks
from pneumo_keras.data import load_dataset
from pneumo_keras.data.audit import audit_dataset
from pneumo_keras.data.near_duplicates import FREQUENCY_COUNT, group_near_duplicates
from pneumo_keras.paths import REFERENCE_REPORTS_DIRECTORY
from pneumo_keras.processor import get_instruction_set
from pneumo_keras.storage.csv_io import read_csv, write_csv

KERMANY_IMAGE_COUNT = 5856
KERMANY_TEST_IMAGE_COUNT = 624
DEMO_IMAGE_COUNT = 332
LARGE_IMAGE_COUNT = 10 * KERMANY_IMAGE_COUNT
NOTEBOOK_EVENT_PATTERN = re.compile(r"(?P<study>[\w-]+): (?P<event>running|finished)\b")
TIMED_CALL_SCRIPT = """
import json, sys, time, pneumo_keras
function = getattr(pneumo_keras, sys.argv[1])
paths, options = json.loads(sys.argv[2])
start_time = time.perf_counter()
function(*paths, **options)
print(time.perf_counter() - start_time)
"""


class Measurement(NamedTuple):
    """A row of `commands.csv`. New rows replace the stored ones that have the same `input`."""

    command: str
    input: str
    cache: str
    seconds: float
    memory_mb: float | None = None


Benchmark = Callable[[Path], Iterator[Measurement]]  # takes a temporary directory


def measure_peak_memory(process: psutil.Popen) -> int:
    """Return the peak resident bytes of `process` and its children, without file mappings, which are reclaimable."""
    peak_bytes = 0
    while process.returncode is None:
        with suppress(psutil.Error):
            usages = [member.memory_info() for member in (process, *process.children(recursive=True))]
            peak_bytes = max(peak_bytes, sum(usage.rss - usage.shared for usage in usages))
        time.sleep(0.2)
    return peak_bytes


def measure_command(name: str, input_name: str, cache_state: str, arguments: list[object]) -> list[Measurement]:
    """Run `pneumo` with `arguments`, and return a measurement for each notebook that it runs and for the command."""
    command = [Path(sys.executable).with_name("pneumo"), *map(str, arguments)]
    measurements = []
    output_lines = []
    notebook_start_times = {}
    start_time = time.perf_counter()
    with (
        ThreadPoolExecutor(1) as pool,
        psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process,
    ):
        peak_bytes = pool.submit(measure_peak_memory, process)
        for line in process.stdout:
            output_lines.append(line)
            if match := NOTEBOOK_EVENT_PATTERN.match(line):
                notebook_start_time = notebook_start_times.setdefault(match["study"], time.perf_counter())
                if match["event"] == "finished":
                    seconds = time.perf_counter() - notebook_start_time
                    measurements.append(Measurement(f"notebook {match['study']}", input_name, cache_state, seconds))
        if process.wait():
            raise SystemExit("".join(output_lines[-30:]))
        seconds = time.perf_counter() - start_time
    return [*measurements, Measurement(name, input_name, cache_state, seconds, peak_bytes.result() / 1e6)]


def convert_to_flags(options: dict[str, Any]) -> list[object]:
    """Convert a command's Python keyword arguments to its command-line options."""
    flags: list[object] = []
    for name, value in options.items():
        if name == "parameters":
            for parameter in value.items():
                flags += ["-p", *parameter]
        elif name == "sweep":
            path = Path(os.environ["PNEUMO_CACHE"], "sweep.yaml")
            path.write_text(json.dumps({"sweep": value}))
            flags += ["-f", path]
        else:
            flags += ["--from" if name == "start" else f"--{name}", value]
    return flags


@contextmanager
def use_empty_cache() -> Iterator[None]:
    """Point `PNEUMO_CACHE` at a temporary directory."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, PNEUMO_CACHE=directory):
        yield


def measure_cli_and_api(
    name: str, input_name: str, command: str, options: dict[str, Any], paths: tuple[Path | str, ...] = ()
) -> Iterator[Measurement]:
    """Time `command` from the shell and as a Python call without its import, each in a new process and cache."""
    with use_empty_cache():
        yield from measure_command(name, input_name, "cold", [command, *paths, *convert_to_flags(options)])
    with use_empty_cache():
        arguments = [sys.executable, "-c", TIMED_CALL_SCRIPT, command, json.dumps([paths, options], default=str)]
        seconds = float(subprocess.run(arguments, check=True, capture_output=True).stdout.split()[-1])
    yield Measurement(f"{name} (from Python)", input_name, "cold", seconds)


def write_synthetic_images(image_count: int, directory: Path) -> Path:
    """Repeat the demo images under new patient ids. Trailing bytes give each file a distinct checksum."""
    demo = load_dataset("demo")
    sources = [(path.parent.relative_to(demo.root), path.read_bytes()) for path in demo.paths]
    for index in range(image_count):
        subdirectory, content = sources[index % len(sources)]
        path = directory / subdirectory / f"person{index // 2}_virus_{index}.jpeg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content + str(index).encode())
    return directory


def write_label_table(image_directory: Path, table_path: Path) -> Path:
    """Write a workbook in the NIH dataset's format that labels the images in `image_directory`."""
    paths = sorted(path.relative_to(image_directory) for path in image_directory.rglob("*.jpeg"))
    findings_by_class = {"NORMAL": "No Finding", "PNEUMONIA": "Mass|Pneumonia"}
    columns = {
        "Image Index": [path.stem for path in paths],
        "Finding Labels": [findings_by_class[path.parent.name] for path in paths],
        "split": [path.parts[0] for path in paths],
    }
    pd.DataFrame(columns).to_excel(table_path, index=False)
    return table_path


def benchmark_scaling(image_count: int, directory: Path) -> Iterator[Measurement]:
    """Time `audit`, `train`, `predict` and `evaluate` on `image_count` images."""
    images = write_synthetic_images(image_count, directory / "images")
    input_name = f"{image_count} phantoms"
    model = directory / "model"
    train_arguments = ["train", "--data", images, "--out", model, "--quick"]
    train_arguments += ["-p", "epochs", 1, "-p", "pretrained", "false"]
    for cache_state in ("cold", "warm"):
        yield from measure_command("audit", input_name, cache_state, ["audit", "--data", images])
        yield from measure_command("train (1 epoch; 48 px)", input_name, cache_state, train_arguments)
    predict_arguments = ["predict", images, "--model", model, "--out", directory / "table.csv"]
    yield from measure_command("predict (that model)", input_name, "none", predict_arguments)
    evaluate_arguments = ["evaluate", "--data", images, "--model", model, "--out", directory / "evaluation"]
    yield from measure_command("evaluate (that model)", input_name, "none", evaluate_arguments)


def benchmark_experiments(image_count: int, directory: Path) -> Iterator[Measurement]:
    """Time `audit`, `evaluate`, a sweep, and `runs` on that sweep's records, on `image_count` images."""
    images = write_synthetic_images(image_count, directory / "images")
    input_name = f"{image_count} phantoms; experiments"
    with use_empty_cache():
        yield from measure_command("audit", input_name, "cold", ["audit", "--data", images])
    with use_empty_cache():
        seconds = timeit(lambda: audit_dataset(load_dataset(images)), number=1)
    yield Measurement("audit (from Python)", input_name, "cold", seconds)

    # The images repeat, so their hashes would form a few large groups. Distinct hashes need the most comparisons.
    hashes = np.random.default_rng(0).integers(2**64, size=(image_count, FREQUENCY_COUNT**2 // 64), dtype="uint64")
    seconds = timeit(partial(group_near_duplicates, hashes), number=1)
    yield Measurement("near-duplicate search of random hashes (from Python)", input_name, "none", seconds)

    options = {"data": images, "subset": "test", "out": directory / "evaluation"}
    yield from measure_cli_and_api("evaluate --subset test", input_name, "evaluate", options)

    options = {"data": images, "out": directory / "sweep", "sweep": {"learning_rate": [1e-3, 1e-2]}}
    options["parameters"] = {"epochs": 1, "image_size": 16}
    yield from measure_cli_and_api("sweep (2 runs; 1 epoch; 16 px)", input_name, "reproduce", options, ("small-cnn",))
    yield from measure_cli_and_api("runs --out", input_name, "runs", {"out": directory / "sweep"})


def benchmark_label_table(image_count: int, directory: Path) -> Iterator[Measurement]:
    """Time `splits`, `evaluate` and `train --from` on `image_count` images that a workbook labels."""
    images = write_synthetic_images(image_count, directory / "images")
    input_name = f"{image_count} phantoms; a sheet"
    label_table = write_label_table(images, directory / "labels.xlsx")
    data_options = {"data": label_table, "images": images, "positive": "Pneumonia"}
    yield from measure_cli_and_api("splits", input_name, "splits", data_options | {"out": directory / "splits.csv"})

    # With a small model, the costs that grow with the number of images dominate.
    small_model = train("demo", directory / "small-model", parameters={"epochs": 1})
    options = data_options | {"model": small_model, "subset": "test", "threshold": 0.4, "prevalence": 0.05}
    options["out"] = directory / "evaluation"
    yield from measure_cli_and_api("evaluate --subset --threshold --prevalence", input_name, "evaluate", options)

    options = data_options | {"out": directory / "fine-tuned"}
    if image_count > 1000:
        name = "train --from (1 epoch; 48 px)"
        options |= {"start": small_model, "parameters": {"epochs": 1}}
    else:
        name = "train --from robust-cnn"
        options |= {"start": "robust-cnn"}
    yield from measure_cli_and_api(name, input_name, "train", options)


def benchmark_compare(max_row_count: int, directory: Path) -> Iterator[Measurement]:
    """Time `compare` on random predictions for the official test set, with as many seeds as fit in the rows."""
    test_images = load_dataset("recorded").manifest.query("folder == 'test'")[["image"]]
    predictions = pd.concat(
        test_images.assign(seed=seed, probability=np.random.RandomState(seed).rand(len(test_images)))
        for seed in range(max_row_count // len(test_images))
    )
    path = directory / "my-model.csv"
    predictions.to_csv(path, index=False)
    options = {"out": directory / "comparison"}
    yield from measure_cli_and_api("compare", f"{len(predictions)} predictions", "compare", options, (path,))


def benchmark_new(directory: Path) -> Iterator[Measurement]:
    """Time `new` in a copy of the notebooks."""
    copy_notebooks(directory)
    input_name = "a copy of the notebooks"
    with patch.dict(os.environ, PNEUMO_STUDIES=str(directory)):
        yield from measure_command("new", input_name, "none", ["new", "one"])
        yield Measurement("new (from Python)", input_name, "none", timeit(partial(new, "two"), number=1))


def benchmark_reproduce(input_name: str, options: list[str], directory: Path) -> Iterator[Measurement]:
    """Time `reproduce` with `options`, and then `export`."""
    reproduce_arguments = ["reproduce", *options, "--out", directory / "reports"]
    for cache_state in ("cold", "warm"):
        yield from measure_command("reproduce", input_name, cache_state, reproduce_arguments)
    export_arguments = ["export", "small-cnn", "--out", directory / "model"]
    for cache_state in ("cold", "warm"):
        yield from measure_command("export small-cnn", input_name, cache_state, export_arguments)


def benchmark_report(directory: Path) -> Iterator[Measurement]:
    """Time `report` on a copy of the reference results."""
    reports = directory / "reports"
    shutil.copytree(REFERENCE_REPORTS_DIRECTORY, reports, ignore=shutil.ignore_patterns("local"))
    yield from measure_command("report", "the kit's records", "none", ["report", "--out", reports])


def list_benchmarks(data: str | None, originals: str | None) -> dict[str, list[Benchmark]]:
    """Return the benchmarks for each value of `--only`."""
    quick_options = ["--quick", "--data", data, "--originals", originals or data]
    return {
        "records": [benchmark_report],
        "demo": [partial(benchmark_reproduce, "demo", ["--data", "demo"])],
        "quick": [partial(benchmark_reproduce, "real images; quick", quick_options)] if data else [],
        "sizes": [partial(benchmark_scaling, count) for count in (KERMANY_IMAGE_COUNT, LARGE_IMAGE_COUNT)],
        "experiments": [partial(benchmark_experiments, count) for count in (KERMANY_IMAGE_COUNT, LARGE_IMAGE_COUNT)],
        "own": [
            benchmark_new,
            *(partial(benchmark_compare, count) for count in (KERMANY_TEST_IMAGE_COUNT, LARGE_IMAGE_COUNT)),
            *(partial(benchmark_label_table, count) for count in (DEMO_IMAGE_COUNT, LARGE_IMAGE_COUNT)),
        ],
    }


def run_benchmark(benchmark: Benchmark) -> pd.DataFrame:
    """Run `benchmark` with an empty cache, and print and return its measurements."""
    rows = []
    with tempfile.TemporaryDirectory() as directory, use_empty_cache():
        for row in benchmark(Path(directory)):
            memory = f", {row.memory_mb:.0f} MB" if row.memory_mb else ""
            print(f"{row.command}, {row.input}, {row.cache}: {row.seconds:.1f} s{memory}")
            rows.append(row)
    return pd.DataFrame(rows).assign(cpu=get_instruction_set()).round({"seconds": 1, "memory_mb": 0})


def main() -> None:
    """Run the selected benchmarks, and update the output file after each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="real images, for `reproduce --quick`")
    parser.add_argument("--originals", help="full-size files, if --data is a resized copy")
    parser.add_argument("--only", choices=list(list_benchmarks(None, None)), help="update only this group")
    parser.add_argument("--out", type=Path, default=Path("reports/commands.csv"))
    arguments = parser.parse_args()
    table = read_csv(arguments.out) if arguments.out.exists() else pd.DataFrame(columns=Measurement._fields)
    for group, benchmarks in list_benchmarks(arguments.data, arguments.originals).items():
        if arguments.only not in (None, group):
            continue
        for benchmark in benchmarks:
            new_rows = run_benchmark(benchmark)
            table = pd.concat([table[~table.input.isin(new_rows.input)], new_rows])
            write_csv(table, arguments.out)


if __name__ == "__main__":
    main()
