"""Detection of the CPU's instruction sets."""

import os
import platform

import pytest

from pneumo_keras import processor


@pytest.mark.parametrize(
    ("features", "environment", "expected"),
    [
        ("AVX2 AVX512F AVX512BF16", {}, "AVX-512 BF16"),
        ("AVX2 AVX512F AVX512BF16", {"ONEDNN_MAX_CPU_ISA": "AVX2"}, "AVX2"),
        ("AVX2 AVX512F AVX512BF16", {"TF_ENABLE_ONEDNN_OPTS": "0"}, "AVX-512"),
        ("AVX2 AVX512F", {}, "AVX-512"),
        ("AVX2", {}, "AVX2"),
        ("NEON", {}, "arm64"),
    ],
)
def test_instruction_set_depends_on_cpu_features_and_environment(monkeypatch, features, environment, expected):
    monkeypatch.setattr(processor, "cpu_features", dict.fromkeys(features.split(), True))
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert processor.get_instruction_set() == expected
    assert processor.has_bfloat16() == expected.endswith("BF16")
