#!/bin/sh
# `uv pip install ARGUMENTS` for a host without a GPU: the CPU builds of ONNX Runtime and, if available, of torch.
# UV is the uv executable. An empty TORCH_BACKEND takes torch from the default index, without trying PyTorch's.
set -eu
uv=${UV:-uv}
backend=${TORCH_BACKEND-cpu}

# Only PyTorch's own index has its CPU build, and a host behind a package mirror may not reach it.
if [ -n "$backend" ] && ! echo torch |
    UV_HTTP_RETRIES=0 "$uv" pip compile --quiet --no-deps --torch-backend "$backend" - >/dev/null 2>&1; then
    echo "PyTorch's index is unreachable, so torch comes from the default index, with the CUDA libraries that it links." >&2
    backend=
fi
exec "$uv" pip install ${backend:+--torch-backend "$backend"} --excludes "$(dirname "$0")/cpu-excludes.txt" onnxruntime "$@"
