"""The code that serves on a GPU, on ONNX Runtime's CPU provider."""

from dataclasses import replace

from nextpick.serving.runtime import CPU, CUDA

DEVICE_ON_CPU = replace(
    CUDA, provider=CPU.provider, device_type=CPU.device_type, provider_options=(), score_buffer_bytes=16 << 20
)
