# An image with built kernels and no C++ compiler. The machine that builds it needs no GPU.
# Put your model's config.json into the clone, and run `docker build -f examples/Dockerfile .` there.
FROM python:3.12 AS build
COPY . /src
RUN python -m venv /venv && /venv/bin/pip install "/src[cuda]"
ENV OPREG_CACHE_DIR=/kernels
RUN /venv/bin/opreg warmup --gpu h100 --model-config /src/config.json

FROM python:3.12-slim
# For Triton's launcher, so that Triton can serve the calls that were not built. Otherwise those fail in a CUDA graph.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
COPY --from=build /venv /venv
COPY --from=build /kernels /opt/kernels
ENV PATH=/venv/bin:$PATH OPREG_CACHE_DIR=/opt/kernels
