# Targets: worker and gpu-worker, which have no torch; trainer, which uses a GPU if it is given one; and cpu-trainer.
FROM python:3.14-slim AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.14-slim AS base
ENV PIP_NO_CACHE_DIR=1 NUMBA_CACHE_DIR=/tmp/numba ORT_DISABLE_TELEMETRY=1
RUN useradd --create-home --uid 1000 nextpick && install --directory --owner nextpick /store /state
RUN pip install uv
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
COPY deploy/install-cpu.sh deploy/cpu-excludes.txt /install/
COPY --from=wheel /wheel /wheel
WORKDIR /home/nextpick
ENTRYPOINT ["nextpick"]

FROM base AS trainer
RUN uv pip install "$(echo /wheel/*.whl)[train,s3,msk]"
USER 1000
CMD ["train", "--every", "1h"]

FROM base AS cpu-trainer
RUN sh /install/install-cpu.sh "$(echo /wheel/*.whl)[train,s3,msk]"
USER 1000
CMD ["train", "--every", "1h"]

FROM base AS gpu-worker
RUN uv pip install "$(echo /wheel/*.whl)[worker,s3,msk,cuda]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
CMD ["worker", "--device", "cuda"]

FROM base AS worker
RUN TORCH_BACKEND= sh /install/install-cpu.sh "$(echo /wheel/*.whl)[worker,s3,msk]"
USER 1000
CMD ["worker"]
