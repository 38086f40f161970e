# docker build --target cpu -t gpucg .
# docker build --target cuda -t gpucg .    (add --build-arg CUDA=cuda12 for a driver before 580, or a V100)
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY gpucg gpucg
COPY kernels kernels
RUN python -m venv /opt/gpucg && /opt/gpucg/bin/pip install --no-cache-dir .

# The CUDA libraries come as wheels, so the image needs no toolkit: only the host's driver, through --gpus.
FROM build AS build-cuda
ARG CUDA=cuda13
RUN /opt/gpucg/bin/pip install --no-cache-dir ".[${CUDA}]"

FROM python:3.12-slim AS runtime
RUN useradd --create-home --uid 1000 gpucg && install -d -o gpucg /work && install -d -m 1777 /cache
# Compiled kernels and their verdicts are kept under HOME, which any --user can write. Mount a volume there to keep them.
ENV PATH=/opt/gpucg/bin:$PATH HOME=/cache
USER 1000
WORKDIR /work
ENTRYPOINT ["gpucg"]
CMD ["--help"]

FROM runtime AS cpu
COPY --from=build /opt/gpucg /opt/gpucg

FROM runtime AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/gpucg /opt/gpucg
