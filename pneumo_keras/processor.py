"""Detection of the CPU's instruction sets, which determine the training speed and precision."""

import os
import platform

from numpy._core._multiarray_umath import __cpu_features__ as cpu_features


def has_avx2() -> bool:
    """Return whether the CPU supports AVX2."""
    return bool(cpu_features.get("AVX2"))


def has_avx512() -> bool:
    """Return whether the CPU supports AVX-512 and oneDNN is allowed to use it."""
    return bool(cpu_features.get("AVX512F")) and not _is_limited_to_avx2()


def has_bfloat16() -> bool:
    """Return whether TensorFlow will use native bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0" or _is_limited_to_avx2():
        return False
    return bool(cpu_features.get("AVX512BF16"))


def get_instruction_set() -> str:
    """Return the name of the widest usable instruction set, as in the `cpu` column of the benchmarks."""
    if has_avx512():
        return "AVX-512 BF16" if has_bfloat16() else "AVX-512"
    return "AVX2" if has_avx2() else platform.machine()


def _is_limited_to_avx2() -> bool:
    return os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"
