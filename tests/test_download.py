"""The Kermany download, with the real kagglehub client against a mock HTTP server on loopback."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
import time
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from pneumo_keras.data import download, load_dataset
from pneumo_keras.data.download import download_kermany
from pneumo_keras.messages import InputError

IMAGE_NAMES = [
    "test/NORMAL/IM-0001-0001.jpeg",
    "test/PNEUMONIA/person1_virus_1.jpeg",
    "train/NORMAL/IM-0002-0001.jpeg",
    "train/PNEUMONIA/person2_bacteria_1.jpeg",
]
IMAGE_PATH = f"chest_xray/{IMAGE_NAMES[0]}"
DUPLICATE_PATH = f"chest_xray/{IMAGE_PATH}"
DEADLINE_SECONDS = 60  # reached only if a test fails

SUBPROCESS_SCRIPT = """
import sys
from pathlib import Path
from filelock import FileLock
from kagglesdk import kaggle_http_client
from pneumo_keras.data import download

kaggle_http_client.get_endpoint = lambda environment: sys.argv[1]
download.CHECKSUM_FILE = Path(sys.argv[2])
acquire = FileLock.acquire  # report lock contention immediately
FileLock.acquire = lambda self, timeout=None: acquire(self, timeout=0 if timeout else None)
print(download.download_kermany())
"""


def build_archive(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in files.items():
            archive.writestr(zipfile.ZipInfo(path), content)
    return buffer.getvalue()


class MockKaggleHandler(BaseHTTPRequestHandler):
    """Like Kaggle, redirect the API call to a storage URL that supports range requests."""

    def do_POST(self):
        self.server.api_requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.request_received.set()
        self.stall_at("api headers")
        self.send_response(302)
        self.send_header("Location", f"{self.server.url}/archive.zip")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_GET(self):
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        self.server.range_offsets.append(offset)
        body = self.server.archive[offset:]
        self.stall_at("storage headers")
        self.send_response(206 if offset else 200)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        chunk_size = len(body) // 15 + 1
        for start in range(0, len(body), chunk_size):
            if start > len(body) // 2:
                self.stall_at("body")
            time.sleep(self.server.chunk_delay_seconds)
            self.wfile.write(body[start : start + chunk_size])

    def stall_at(self, stage):
        if self.server.stall_stage == stage:
            self.server.stall_released.wait(DEADLINE_SECONDS)
            self.server.stall_released.set()

    def log_message(self, *_):
        pass


class MockKaggleServer(ThreadingHTTPServer):
    def __init__(self, archive):
        super().__init__(("127.0.0.1", 0), MockKaggleHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.archive = archive
        self.api_requests = []
        self.range_offsets = []
        self.chunk_delay_seconds = 0
        self.stall_stage = None
        self.stall_released = threading.Event()
        self.request_received = threading.Event()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # the client disconnects after a timeout
            super().handle_error(request, client_address)


@pytest.fixture
def archive_files(write_images, tmp_path, monkeypatch):
    """Synthetic files in Kaggle's layout, whose checksums replace the packaged list."""
    image_directory = write_images(*IMAGE_NAMES)
    files = {"chest_xray/.DS_Store": b"ignored", f"chest_xray/__MACOSX/{IMAGE_PATH}": b"ignored"}
    checksum_lines = []
    for name in IMAGE_NAMES:
        content = (image_directory / name).read_bytes()
        files[f"chest_xray/{name}"] = content
        files[f"chest_xray/chest_xray/{name}"] = content
        checksum_lines.append(f"{hashlib.sha256(content).hexdigest()}  {name}\n")
    monkeypatch.setattr(download, "CHECKSUM_FILE", tmp_path / "images.sha256")
    download.CHECKSUM_FILE.write_text("".join(checksum_lines))
    return files


@pytest.fixture
def server(archive_files, cold_cache, tmp_path, monkeypatch):
    """The only endpoint of kagglehub, which gets an empty cache and neither credentials nor a proxy."""
    for name in list(os.environ):
        if name.startswith(("KAGGLE", "TBE_RUNTIME")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE", "KAGGLE_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path / "kagglehub"))
    with MockKaggleServer(build_archive(archive_files)) as mock_server:
        monkeypatch.setattr("kagglesdk.kaggle_http_client.get_endpoint", lambda environment: mock_server.url)
        threading.Thread(target=mock_server.serve_forever, args=(0.01,), daemon=True).start()
        yield mock_server
        mock_server.stall_released.set()
        mock_server.shutdown()


def test_download_requests_the_pinned_version_and_loads_each_image_once(server):
    assert len(load_dataset()) == len(IMAGE_NAMES)
    assert server.api_requests == [
        {"ownerSlug": "paultimothymooney", "datasetSlug": "chest-xray-pneumonia", "datasetVersionNumber": 2}
    ]


def test_pneumo_data_takes_precedence_over_the_download(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PNEUMO_DATA", str(tmp_path / "images"))
    assert load_dataset().root == tmp_path / "images"
    assert server.api_requests == []


def test_second_run_neither_downloads_nor_verifies(server, capsys):
    root_directory = download_kermany()
    assert "verifying" in capsys.readouterr().err
    assert download_kermany() == root_directory
    assert "verifying" not in capsys.readouterr().err
    assert len(server.api_requests) == 1


def test_concurrent_processes_with_different_caches_download_once_and_log_to_stderr(server, tmp_path):
    def start_download(cache_name):
        command = [sys.executable, "-c", SUBPROCESS_SCRIPT, server.url, download.CHECKSUM_FILE]
        environment = os.environ | {"PNEUMO_CACHE": str(tmp_path / cache_name)}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    server.stall_stage = "api headers"
    with start_download("first") as first_process:
        assert server.request_received.wait(DEADLINE_SECONDS)
        with start_download("second") as second_process:
            has_waited = any("waiting for another process" in line for line in second_process.stderr)
            server.stall_released.set()
            for process in (first_process, second_process):
                output, log = process.communicate(timeout=DEADLINE_SECONDS)
                assert process.returncode == 0, log
                assert output.splitlines() == [str(tmp_path / "kagglehub/datasets" / download.KAGGLE_HANDLE)]
    assert has_waited
    assert len(server.api_requests) == 1


@pytest.mark.parametrize("stall_stage", ["api headers", "storage headers", "body"])
def test_stalled_server_times_out_and_the_next_run_recovers(server, archive_files, monkeypatch, stall_stage):
    original_send = requests.Session.send
    server.stall_stage = stall_stage
    with monkeypatch.context() as patch:
        patch.setattr(download, "TIMEOUT_SECONDS", 0.2)
        with pytest.raises(InputError, match=r"timed out.*--data PATH.*--data demo"):
            download_kermany()
    assert requests.Session.send is original_send
    server.stall_released.set()
    assert (download_kermany() / IMAGE_PATH).read_bytes() == archive_files[IMAGE_PATH]


def test_timeout_does_not_limit_the_total_duration(server, archive_files, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1.0)
    server.chunk_delay_seconds = 0.08  # 15 chunks take 1.2 s
    assert (download_kermany() / IMAGE_PATH).read_bytes() == archive_files[IMAGE_PATH]


def test_partial_archive_is_kept_after_a_timeout_and_resumed(server, archive_files, tmp_path, monkeypatch):
    archive_path = tmp_path / "kagglehub/datasets/paultimothymooney/chest-xray-pneumonia/2.archive"
    archive_path.parent.mkdir(parents=True)
    archive_path.write_bytes(server.archive[:1000])
    server.stall_stage = "api headers"
    with monkeypatch.context() as patch:
        patch.setattr(download, "TIMEOUT_SECONDS", 0.2)
        with pytest.raises(InputError, match="timed out"):
            download_kermany()
    server.stall_released.set()
    assert (download_kermany() / IMAGE_PATH).read_bytes() == archive_files[IMAGE_PATH]
    assert server.range_offsets == [0, 1000]


def test_corrupt_archive_is_not_reused(server, archive_files):
    valid_archive = server.archive
    server.archive = valid_archive.replace(archive_files[IMAGE_PATH], archive_files[IMAGE_PATH][::-1])
    with pytest.raises(InputError, match="BadZipFile"):
        download_kermany()
    server.archive = valid_archive
    assert (download_kermany() / IMAGE_PATH).read_bytes() == archive_files[IMAGE_PATH]


@pytest.mark.parametrize(
    ("path", "reason"),
    [(IMAGE_PATH, "SHA-256 mismatch"), (DUPLICATE_PATH, "SHA-256 mismatch"), (IMAGE_PATH, "missing")],
)
def test_invalid_file_is_named_on_every_run_until_a_download_passes(server, archive_files, path, reason):
    invalid_files = archive_files | {path: archive_files[f"chest_xray/{IMAGE_NAMES[1]}"]}
    if reason == "missing":
        del invalid_files[path]
    server.archive = build_archive(invalid_files)
    for _ in range(2):
        with pytest.raises(InputError, match="Run the command again") as error:
            load_dataset()
        assert str(error.value).splitlines()[1:] == [f"  {path}: {reason}"]
    server.archive = build_archive(archive_files)
    assert len(load_dataset()) == len(IMAGE_NAMES)
    assert len(server.api_requests) == 3


def test_file_truncated_after_verification_is_detected_and_restored(server, archive_files):
    os.truncate(download_kermany() / IMAGE_PATH, 100)
    with pytest.raises(InputError, match=f"{IMAGE_PATH}: SHA-256 mismatch"):
        download_kermany()
    assert (download_kermany() / IMAGE_PATH).read_bytes() == archive_files[IMAGE_PATH]


def test_added_image_is_rejected_but_not_deleted(server, archive_files, tmp_path):
    added_path = download_kermany() / "chest_xray/train/NORMAL/added.jpeg"
    added_path.write_bytes(archive_files[IMAGE_PATH])
    with pytest.raises(InputError, match=r"not part of the Kermany dataset.*\n  chest_xray/train/NORMAL/added.jpeg"):
        download_kermany()
    added_path.rename(tmp_path / "added.jpeg")
    assert len(load_dataset()) == len(IMAGE_NAMES)
    assert len(server.api_requests) == 1


@pytest.fixture
def existing_copy(archive_files, tmp_path):
    """kagglehub's cache after a download by another program."""
    root_directory = tmp_path / "kagglehub/datasets" / download.KAGGLE_HANDLE
    zipfile.ZipFile(io.BytesIO(build_archive(archive_files))).extractall(root_directory)
    (root_directory.parent.parent / "2.complete").touch()
    return root_directory


def test_existing_copy_is_verified_without_network_or_write_access(server, existing_copy, tmp_path, capsys):
    # Permission bits do not restrict the superuser, so detect writes by their modification times.
    paths = list((tmp_path / "kagglehub").rglob("*"))
    for path in paths:
        os.utime(path, (0, 0))
    assert download_kermany() == existing_copy
    assert "verifying" in capsys.readouterr().err
    assert [path for path in paths if path.stat().st_mtime] == []
    assert server.api_requests == []


def test_invalid_read_only_copy_is_rejected_until_kagglehub_cache_changes(server, existing_copy, tmp_path, monkeypatch):
    def raise_permission_error(path):
        raise PermissionError(path)

    (existing_copy / IMAGE_PATH).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(download, "acquire_lock", raise_permission_error)
        for _ in range(2):
            with pytest.raises(InputError, match=rf"read-only. Set KAGGLEHUB_CACHE.*\n  {IMAGE_PATH}: missing"):
                download_kermany()
    monkeypatch.setenv("KAGGLEHUB_CACHE", str(tmp_path / "writable"))
    assert download_kermany().is_relative_to(tmp_path / "writable")


def test_packaged_checksums_cover_the_official_splits():
    rows = [line.split() for line in download.CHECKSUM_FILE.read_text().splitlines()]
    assert Counter(name.split("/")[0] for _, name in rows) == {"train": 5216, "val": 16, "test": 624}
    assert len({checksum for checksum, _ in rows}) == 5824
    assert all(re.fullmatch("[0-9a-f]{64}", checksum) for checksum, _ in rows)
