# docker build --target proxy|cpu|cuda --tag tokenweir .    (see docs/deployment.md)
ARG PYTHON_IMAGE=python:3.12-slim
ARG CUDA_VERSION=13.0.1

FROM ${PYTHON_IMAGE} AS proxy-build
RUN python -m venv /opt/tokenweir
WORKDIR /src
COPY . .
RUN /opt/tokenweir/bin/pip install --no-cache-dir '.[otel,postgres,redis]'


FROM ${PYTHON_IMAGE} AS cpu-build
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential
RUN python -m venv /opt/tokenweir
WORKDIR /src
# Only what the compile reads, so that a change to the proxy does not repeat it.
COPY pyproject.toml ./
COPY scripts scripts
# Not the build machine's instructions: on x86-64, this asks for AVX2 and nothing newer.
ARG CMAKE_ARGS="-DGGML_NATIVE=OFF"
RUN /opt/tokenweir/bin/python scripts/install_llama.py
COPY . .
RUN /opt/tokenweir/bin/pip install --no-cache-dir '.[embedded,otel,postgres,redis]'


FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS cuda-build
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential python3-venv
RUN python3 -m venv /opt/tokenweir
WORKDIR /src
COPY pyproject.toml ./
COPY scripts scripts
# A build sees no GPU. Without GGML_NATIVE, llama.cpp compiles for its own list of them.
ARG CMAKE_ARGS="-DGGML_NATIVE=OFF"
RUN CMAKE_ARGS="-DGGML_CUDA=ON ${CMAKE_ARGS}" /opt/tokenweir/bin/python scripts/install_llama.py
COPY . .
RUN /opt/tokenweir/bin/pip install --no-cache-dir '.[embedded,otel,postgres,redis]'


FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --create-home tokenweir \
    && install -d -o tokenweir -g tokenweir /cache
COPY --from=cuda-build /opt/tokenweir /opt/tokenweir
ENV PATH=/opt/tokenweir/bin:$PATH XDG_CACHE_HOME=/cache
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["tokenweir"]
CMD ["serve", "/etc/tokenweir/config.yaml", "--host", "0.0.0.0"]


FROM ${PYTHON_IMAGE} AS base
# /cache is made here so that a volume mounted on it belongs to this user.
RUN useradd --uid 10001 --user-group --create-home tokenweir \
    && install -d -o tokenweir -g tokenweir /cache
ENV PATH=/opt/tokenweir/bin:$PATH XDG_CACHE_HOME=/cache
EXPOSE 8000
# No shell in between: the proxy is PID 1, and gets SIGTERM and SIGHUP itself.
ENTRYPOINT ["tokenweir"]
CMD ["serve", "/etc/tokenweir/config.yaml", "--host", "0.0.0.0"]


FROM base AS cpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 libstdc++6 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cpu-build /opt/tokenweir /opt/tokenweir
USER 10001:10001


# Last, so that it is the default.
FROM base AS proxy
COPY --from=proxy-build /opt/tokenweir /opt/tokenweir
USER 10001:10001
