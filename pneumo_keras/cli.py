"""Parse the arguments of the `pneumo` command, and dispatch to a handler that returns the exit status.

Each handler imports what it needs, so that `--help` and `predict` start quickly.
"""

import argparse
import json
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import pneumo_keras
from pneumo_keras.messages import InputError, format_error
from pneumo_keras.native_logs import attach_native_log, capture_native_log
from pneumo_keras.startup import optimize_startup

if TYPE_CHECKING:
    from pneumo_keras.studies.runner import Outcome

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141

MULTIPLE_VALUES: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
TABLE_OPTIONS = ("--column", "--images", "--positive", "--negative")
DATA_OPTIONS = ("--data", *TABLE_OPTIONS)
SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "--data": {
        "metavar": "PATH",
        "help": "a directory, an archive, a label table or 'demo' (default: $PNEUMO_DATA, else download Kermany)",
    },
    "--column": {
        **MULTIPLE_VALUES,
        "metavar": "ROLE=COLUMN",
        "help": "the label table's column for the role file, label, patient, fold or split (or fold=none, split=none)",
    },
    "--images": {"metavar": "DIR", "help": "the label table's image directory (default: the table's directory)"},
    "--positive": {**MULTIPLE_VALUES, "metavar": "VALUE", "help": "label values that mean pneumonia"},
    "--negative": {**MULTIPLE_VALUES, "metavar": "VALUE", "help": "more label values that mean normal, or 'others'"},
    "--seeds": {"default": "0", "help": "random seeds, such as 0,1,2 (default: %(default)s)"},
    "--threshold": {"metavar": "P", "type": float, "help": "the decision threshold (default: the model's)"},
    "--unlike": {"metavar": "PATH", "help": "a directory of out-of-distribution examples that the model must reject"},
    "--model": {"metavar": "DIR", "help": "a bundle from `export` or `train` (default: the shipped robust-cnn)"},
    "--json": {"action": "store_true", "help": "print JSON"},
    "--quick": {"action": "store_true", "help": "shorten the recipe, as a smoke test"},
    "-p": {
        "dest": "parameters",
        "nargs": 2,
        "action": "append",
        "default": [],
        "metavar": ("NAME", "VALUE"),
        "help": "set a notebook parameter",
    },
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in `sys.argv` by default, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    optimize_startup()
    if argv is None:  # the streams of a caller in Python stay unchanged
        capture_native_log()
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with attach_native_log():
            return arguments.handler(arguments)
    except BrokenPipeError:  # as in `pneumo predict DIR | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (InputError, OSError) as error:
        print(f"pneumo: {format_error(error)}", file=sys.stderr)
        return EXIT_INVALID_INPUT
    except KeyboardInterrupt:
        print("\npneumo: interrupted. Run the same command again to resume.", file=sys.stderr)
        return EXIT_INTERRUPTED


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. The docstring of each command's handler is its help text."""
    parser = argparse.ArgumentParser(prog="pneumo", description=pneumo_keras.__doc__)
    parser.add_argument("--version", action="version", version=pneumo_keras.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, handler: Callable[[Namespace], int], *shared_options: str) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        subparser.set_defaults(handler=handler)
        for option in shared_options:
            subparser.add_argument(option, **SHARED_OPTIONS[option])
        return subparser

    command = add_command("reproduce", _reproduce_studies, *DATA_OPTIONS, "--quick", "-p")
    command.add_argument("studies", nargs="*", metavar="STUDY", help="such as small-cnn (default: all)")
    command.add_argument("--originals", metavar="PATH", help="the full-size files, if --data is a resized copy")
    command.add_argument("--external", metavar="PATH", help="labelled images from another hospital, for testing only")
    # These have no argparse default, which would override the parameter file.
    command.add_argument("--seeds", help="random seeds, such as 0,1,2 (default: 0)")
    command.add_argument("--out", metavar="DIR", help="the output directory (default: reports/local)")
    command.add_argument(
        "-f", dest="parameter_file", metavar="FILE.yaml", help="read parameters from this file, and run its `sweep`"
    )
    command.add_argument("--folds", metavar="COUNT", type=int, help="cross-validate by patient, with this many folds")
    command.add_argument("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")

    command = add_command("report", _render_reports)
    command.add_argument("studies", nargs="*", metavar="STUDY", help="default: all that have records")
    _add_output_directory(command, "reports/local")

    add_command("audit", _audit_dataset, *DATA_OPTIONS, "--json")

    command = add_command("predict", _predict_images, "--model", "--threshold")
    command.add_argument("paths", nargs="+", metavar="PATH", help="image files or directories")
    command.add_argument("--out", metavar="FILE.csv", type=Path, help="the output file (default: standard output)")
    command.add_argument("--heatmaps", metavar="DIR", help="also write a Grad-CAM overlay of each scored image")
    command.add_argument("--all", action="store_true", help="also score out-of-scope images")

    command = add_command("evaluate", _evaluate_model, *DATA_OPTIONS, "--model", "--threshold", "--json")
    _add_output_directory(command, "reports/local/evaluation")
    command.add_argument("--by", **MULTIPLE_VALUES, metavar="COLUMN", help="also score subgroups by these columns")
    command.add_argument("--subset", metavar="NAME", help="score only this subset, such as test")
    command.add_argument("--prevalence", metavar="P", type=float, help="for the predictive values, such as 0.05")

    command = add_command("train", _train_bundle, *DATA_OPTIONS, "--unlike", "--quick", "-p")
    command.add_argument("--from", dest="start", metavar="DIR|robust-cnn", help="the bundle to fine-tune")
    command.add_argument("--out", metavar="DIR", required=True, help="the bundle directory")
    command.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")

    command = add_command("runs", _list_runs)
    command.add_argument("--out", metavar="DIR", help="list the runs recorded in this directory (default: the cache)")
    output_formats = ("table", "csv", "json", "markdown", "latex")
    command.add_argument("--format", choices=output_formats, default="table", help="default: %(default)s")

    command = add_command("export", _export_bundle, *TABLE_OPTIONS, "--unlike", "--threshold")
    command.add_argument(
        "source",
        metavar="STUDY|RUN_ID|BUNDLE",
        help="a reproduced study, an id from `pneumo runs`, or a bundle whose out-of-distribution detector to refit",
    )
    command.add_argument("--out", metavar="DIR", required=True, help="the bundle directory")
    command.add_argument("--data", metavar="PATH", help="the run's dataset, if that is ambiguous or was not stored")
    command.add_argument("--name", help="the model name, such as densenet201 (default: the first)")
    command.add_argument("--split", help="the split name (default: the first, which is official if the data has it)")
    command.add_argument("--seed", type=int, help="the random seed (default: the first)")

    command = add_command("splits", _write_splits, *DATA_OPTIONS, "--seeds")
    command.add_argument("--out", metavar="FILE.csv", required=True, help="the output file")

    command = add_command("compare", _compare_predictions, "--json")
    command.add_argument("files", nargs="+", metavar="FILE.csv", help="with the columns image and probability")
    _add_output_directory(command, "reports/local/compared")

    command = add_command("new", _create_study)
    command.add_argument("name", metavar="NAME", help="such as my-paper")
    command.add_argument("--from", dest="start", metavar="STUDY", help="the study to copy (default: a small CNN)")

    add_command("fetch", _fetch_resources, *DATA_OPTIONS)

    command = add_command("notebooks", _copy_notebooks)
    command.add_argument("output_directory", metavar="DIR", type=Path, help="the output directory")

    command = add_command("cache", _manage_cache)
    command.add_argument(
        "--clear", nargs="*", metavar="SECTION", help="remove these sections, or 'all' (default: all except runs)"
    )
    return parser


def _add_output_directory(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--out", metavar="DIR", default=default, help="the output directory (default: %(default)s)")


def _parse_table_arguments(arguments: Namespace) -> dict[str, Any]:
    """Combine the `TABLE_OPTIONS` into the `columns` argument of the Python functions."""
    from pneumo_keras.data.label_tables import parse_table_options

    column_names = {}
    for assignment in arguments.column:
        role, separator, column_name = assignment.partition("=")
        if not separator:
            raise InputError(f"--column takes ROLE=COLUMN, such as patient=MRN, not '{assignment}'.")
        column_names[role] = column_name
    return parse_table_options(column_names, arguments.images, arguments.positive, arguments.negative)


def _print_privacy_notice(paths: Sequence[Path], stream: TextIO) -> None:
    print(f"Private, because image file names can identify patients: {', '.join(map(str, paths))}", file=stream)


def _print_outcomes(outcomes: Sequence["Outcome"]) -> int:
    """Print each study's summary and report path, and return the exit status."""
    print()
    report_directories = []
    for outcome in outcomes:
        print(f"{outcome.study}: {outcome.summary}")
        if outcome.report:
            print(f"  {outcome.report / 'report.html'}")
            report_directories.append(outcome.report)
    for output_directory in dict.fromkeys(directory.parent for directory in report_directories):
        if (output_directory / "index.html").exists():  # experiments have no scoreboard
            print(f"Scoreboard: {output_directory / 'index.html'}")
    private_tables = [directory / "*.csv" for directory in report_directories if (directory / "PRIVATE.txt").exists()]
    if private_tables:
        _print_privacy_notice(private_tables, sys.stdout)
    return 0 if len(report_directories) == len(outcomes) else EXIT_FAILURE


def _reproduce_studies(arguments: Namespace) -> int:
    """Run studies and write their reports."""
    from pneumo_keras.studies.sweeps import read_parameter_file

    options = read_parameter_file(arguments.parameter_file) if arguments.parameter_file else {}
    for name in ("data", "originals", "external", "out", "seeds", "folds", "scheduler"):
        if getattr(arguments, name) is not None:
            options[name] = getattr(arguments, name)
    options["quick"] = arguments.quick or options.get("quick", False)
    options["parameters"] = options.get("parameters", {}) | dict(arguments.parameters)
    options["columns"] = options.get("columns", {}) | _parse_table_arguments(arguments)
    return _print_outcomes(pneumo_keras.reproduce(*arguments.studies, **options))


def _render_reports(arguments: Namespace) -> int:
    """Render reports again from their records, without images or training."""
    return _print_outcomes(pneumo_keras.report(*arguments.studies, out=arguments.out))


def _audit_dataset(arguments: Namespace) -> int:
    """Count images, duplicates and patients, and measure data leakage and shortcuts."""
    from pneumo_keras.data.audit import audit_dataset, format_audit
    from pneumo_keras.data.sources import open_dataset

    dataset = open_dataset(arguments.data, _parse_table_arguments(arguments))
    dataset.pixels()  # only decoding detects a truncated file
    audit = audit_dataset(dataset)
    print(json.dumps(audit, indent=2) if arguments.json else format_audit(audit))
    return 0


def _predict_images(arguments: Namespace) -> int:
    """Predict the probability of pneumonia for image files."""
    from pneumo_keras.bundles.bundle import Bundle
    from pneumo_keras.commands.predict import predict_images
    from pneumo_keras.commands.predict_output import format_counts, format_csv, validate_output_file, write_output_file

    output_path = arguments.out
    if output_path:
        validate_output_file(output_path)
        output_path.parent.mkdir(parents=True, exist_ok=True)
    bundle = Bundle(arguments.model, arguments.threshold)
    predictions = predict_images(arguments.paths, bundle, arguments.all, arguments.heatmaps)
    if output_path:
        write_output_file(predictions, output_path)
    else:
        print(format_csv(predictions).decode(), end="", flush=True)

    if output_path or any(prediction.note for prediction in predictions):
        print(format_counts(predictions), file=sys.stderr)
    if output_path:
        _print_privacy_notice([output_path], sys.stderr)
    return EXIT_FAILURE if any(prediction.failed for prediction in predictions) else 0


def _evaluate_model(arguments: Namespace) -> int:
    """Evaluate a model on labelled images."""
    evaluation = pneumo_keras.evaluate(
        arguments.data,
        arguments.model,
        arguments.out,
        columns=_parse_table_arguments(arguments),
        by=arguments.by,
        subset=arguments.subset,
        threshold=arguments.threshold,
        prevalence=arguments.prevalence,
    )
    output_directory = evaluation.directory or Path(arguments.out)
    status_stream = sys.stderr if arguments.json else sys.stdout
    print(json.dumps(evaluation.summary, indent=2) if arguments.json else evaluation)
    print(f"\nReport: {output_directory / 'report.html'}", file=status_stream)
    _print_privacy_notice([output_directory / "predictions.csv"], status_stream)
    return 0


def _train_bundle(arguments: Namespace) -> int:
    """Train the robust-cnn recipe on your images, and write a bundle."""
    from pneumo_keras.bundles.bundle import Bundle
    from pneumo_keras.bundles.model_card import format_adaptation

    bundle_directory = pneumo_keras.train(
        arguments.data,
        arguments.out,
        parameters=dict(arguments.parameters),
        columns=_parse_table_arguments(arguments),
        seed=arguments.seed,
        quick=arguments.quick,
        start=arguments.start,
        unlike=arguments.unlike,
    )
    if arguments.start:
        print(format_adaptation(Bundle(bundle_directory).metadata), end="\n\n")
    print(f"Bundle: {bundle_directory}")
    print(f"Model card: {bundle_directory / 'README.md'}")
    return 0


def _list_runs(arguments: Namespace) -> int:
    """List the finished runs in the cache or in an output directory, with their ids, parameters and scores."""
    from pneumo_keras.commands.runs import format_runs, runs

    print(format_runs(runs(arguments.out), arguments.format))
    return 0


def _export_bundle(arguments: Namespace) -> int:
    """Write the model of a finished run as a bundle."""
    bundle_directory = pneumo_keras.export(
        arguments.source,
        arguments.out,
        columns=_parse_table_arguments(arguments),
        data=arguments.data,
        name=arguments.name,
        split=arguments.split,
        seed=arguments.seed,
        threshold=arguments.threshold,
        unlike=arguments.unlike,
    )
    print(f"Bundle: {bundle_directory}")
    return 0


def _write_splits(arguments: Namespace) -> int:
    """Write the training, validation and test images of each split to a CSV file."""
    pneumo_keras.splits(arguments.data, arguments.out, arguments.seeds, columns=_parse_table_arguments(arguments))
    print(f"Splits: {arguments.out}. Keep this file private if the image file names can identify patients.")
    return 0


def _compare_predictions(arguments: Namespace) -> int:
    """Compare your model's predictions with those of the reference models."""
    comparison = pneumo_keras.compare(*arguments.files, out=arguments.out)
    output_directory = comparison.directory or Path(arguments.out)
    status_stream = sys.stderr if arguments.json else sys.stdout
    print(json.dumps(comparison.summary, indent=2) if arguments.json else comparison)
    print(f"\nReport: {output_directory / 'report.html'}", file=status_stream)
    return 0


def _create_study(arguments: Namespace) -> int:
    """Create a study of another paper."""
    from pneumo_keras.studies.discovery import get_studies_root

    study = pneumo_keras.new(arguments.name, arguments.start)
    root_directory = study.paper_directory.parent.parent
    example_command = f"pneumo reproduce {study.name} comparison --data demo"
    if root_directory != get_studies_root():
        example_command = f"PNEUMO_STUDIES={shlex.quote(str(root_directory))} {example_command}"
    print(f"Notebook: {study.source}")
    print(f"Claims: {study.paper_directory / 'claims.toml'}")
    print(f"Try it: {example_command}")
    return 0


def _fetch_resources(arguments: Namespace) -> int:
    """Download the images and the pretrained weights for offline use."""
    from pneumo_keras.commands.fetch import fetch_resources

    errors = fetch_resources(arguments.data, _parse_table_arguments(arguments))
    for name, error in errors.items():
        print(f"{name}: {error or 'ready'}")
    return EXIT_FAILURE if any(errors.values()) else 0


def _copy_notebooks(arguments: Namespace) -> int:
    """Copy the notebooks and papers to a directory for editing."""
    from pneumo_keras.commands.notebooks import copy_notebooks

    copy_notebooks(arguments.output_directory)
    print(f"Open {arguments.output_directory / 'notebooks'} in JupyterLab.")
    print(f"To run your copies in batch, set PNEUMO_STUDIES={arguments.output_directory.absolute()}")
    return 0


def _manage_cache(arguments: Namespace) -> int:
    """Show the size of the cache, or clear it."""
    from pneumo_keras.commands.cache import format_cache_usage
    from pneumo_keras.storage.cache import clear_cache

    if arguments.clear is not None:
        clear_cache(arguments.clear)
    print(format_cache_usage())
    return 0
