"""Environment variables that bear on float32 precision."""

import os

from .._policy import Policy, switches_set_to

MEANINGS = {
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1 starts torch with TF32 matmuls on; a later setting in code still wins",
    "NVIDIA_TF32_OVERRIDE": "0 turns TF32 off in cuBLAS and cuDNN whatever torch says; 1 is reported to force it on",
    "ONEDNN_DEFAULT_FPMATH_MODE": "any value but STRICT lets oneDNN round on a CPU whatever torch says",
    "DNNL_DEFAULT_FPMATH_MODE": "the older name of ONEDNN_DEFAULT_FPMATH_MODE",
    "HIPBLASLT_ALLOW_TF32": "1 was needed for TF32 matmuls in the first ROCm builds that had them",
    "TRITON_F32_DEFAULT": "sets the precision of tl.dot in hand-written Triton kernels, which ignore torch's flags",
    "CUBLAS_EMULATE_SINGLE_PRECISION": "1 lets the cuBLAS of CUDA 13 emulate float32 with bfloat16",
    "CUBLAS_EMULATION_STRATEGY": "chooses when the cuBLAS of CUDA 13 emulates float32",
}


def variables() -> dict[str, str]:
    """Return those of the variables in :data:`MEANINGS` that are set, with their values."""
    return {name: os.environ[name] for name in MEANINGS if name in os.environ}


def conflicts(environment: dict[str, str], asked: Policy, tf32_matmul: bool) -> list[str]:
    """Return a message for each variable that defeats the policy or strict mode, or that turned TF32 on unasked."""
    found = []
    override = environment.get("NVIDIA_TF32_OVERRIDE", "").strip()
    if override == "0" and switches_set_to(asked, "tf32", "medium", "auto"):
        found.append(
            f"NVIDIA_TF32_OVERRIDE=0 turns TF32 off in NVIDIA's libraries, so policy '{asked}' gains no speed. "
            "Unset it to use TF32."
        )
    if override == "1":
        found.append(
            "NVIDIA_TF32_OVERRIDE=1 can force TF32 on in NVIDIA's libraries, also in strict regions and in the "
            "FP32 shadow. Unset it."
        )
    for name in ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"):
        if environment.get(name, "").strip().upper() not in ("", "STRICT"):
            found.append(
                f"{name}={environment[name]} lets the CPU round float32 operands, also in strict regions and in the "
                "FP32 shadow. Unset it."
            )
    cublas = environment.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "").strip()
    if cublas == "1" and asked.matmul == "inherit" and tf32_matmul:
        found.append(
            "TF32 matmuls are on because TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 is set, as in NVIDIA's containers. "
            "Pass policy='tf32' to keep them on purpose, or policy='fp32' to turn them off."
        )
    return found
