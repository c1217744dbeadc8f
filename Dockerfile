# docker build --tag tierline:latest .
# docker build --tag tierline:cuda --target cuda .
FROM python:3.12-slim AS base
# Caches go in the home. It is open to all, since a pod may ask for another user's number, and HOME
# and USER are set because such a number has no entry in /etc/passwd.
RUN useradd --create-home --uid 1000 tierline && chmod 1777 /home/tierline
ENV HOME=/home/tierline \
    USER=tierline \
    PATH=/opt/tierline/bin:$PATH
WORKDIR /home/tierline
CMD ["tierline", "--help"]

FROM base AS compiler
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/tierline

FROM compiler AS build
COPY . /source
RUN HOME=/root pip install --no-cache-dir '/source[mpi,router]'

# PyPI's PyTorch brings CUDA's libraries, NCCL and Triton. Triton needs the compiler as it runs, and
# without libibverbs and its providers NCCL falls back from InfiniBand and RoCE to TCP.
FROM compiler AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN HOME=/root pip install --no-cache-dir '/source[mpi,router,torch]'
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Kubernetes can only check runAsNonRoot against a number.
USER 1000:1000

FROM base
COPY --from=build /opt/tierline /opt/tierline
USER 1000:1000
