"""Running studies on a local Dask cluster."""

import logging
import threading
import time

import distributed
import psutil
import pytest

from pneumo_keras import reproduce
from pneumo_keras.messages import InputError
from pneumo_keras.storage.csv_io import read_csv
from pneumo_keras.studies import cluster
from pneumo_keras.studies.plan import Plan, PlannedJob
from pneumo_keras.studies.runner import Outcome, StudyRequest

CHECKPOINT_TIMEOUT_SECONDS = 240


def start_cluster(worker_count):
    return distributed.LocalCluster(
        n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )


@pytest.mark.slow
def test_reproduce_finishes_after_worker_is_killed(cold_cache, tmp_path, capsys):
    killed_processes = []

    def kill_worker_during_training(pid):
        deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
        while len(list(cold_cache.glob("runs/*/checkpoint.npz"))) < 2:
            if time.monotonic() > deadline:
                return
            time.sleep(0.05)
        worker = psutil.Process(pid)
        for process in (worker, *worker.children(recursive=True)):
            process.kill()
            killed_processes.append(process)

    with start_cluster(worker_count=2) as local_cluster:
        threading.Thread(target=kill_worker_during_training, args=[local_cluster.workers[0].pid], daemon=True).start()
        [outcome] = reproduce(
            "small-cnn",
            data="demo",
            seeds=[0, 1],
            parameters={"epochs": 12, "image_size": 16, "compare_unweighted": False, "compare_grouped": False},
            out=tmp_path,
            scheduler=local_cluster.scheduler_address,
        )

    assert len(killed_processes) >= 2
    assert outcome.report, outcome.summary
    assert read_csv(outcome.report / "models.csv").seed.tolist() == [0, 1]
    assert len(list(cold_cache.glob("runs/*/run.json"))) == 2
    assert "small-cnn: running the notebook" in capsys.readouterr().err  # logged by a worker's child process


@pytest.mark.slow
def test_daemonic_worker_relays_progress_and_reports_failed_job(tmp_path, capsys, monkeypatch):
    def run_study(name, _parameters, output_directory, _defer_scoreboard):
        logging.getLogger("pneumo_keras").info("status message")
        return Outcome(name, output_directory, "finished")

    def train_job(*_):
        raise InputError("invalid job")

    monkeypatch.setattr(cluster, "run_study", run_study)
    monkeypatch.setattr(cluster, "_train_job", train_job)
    plans = {"first": Plan([PlannedJob("job", "cached")]), "second": Plan([PlannedJob("job", "to train")])}
    requests = [StudyRequest(name, {}, tmp_path) for name in plans]
    with (
        start_cluster(worker_count=1) as local_cluster,
        cluster.connect_client(local_cluster.scheduler_address, [str(tmp_path)]) as client,
    ):
        outcomes = cluster.run_studies_on_cluster(client, requests, plans)

    assert outcomes == [Outcome("first", tmp_path, "finished"), Outcome("second", None, "FAILED. invalid job")]
    assert capsys.readouterr().err.count("status message") == 1


def test_connect_client_rejects_scheduler_without_workers(monkeypatch):
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 1)
    with start_cluster(worker_count=0) as local_cluster, pytest.raises(InputError, match="no workers"):
        cluster.connect_client(local_cluster.scheduler_address, [])
