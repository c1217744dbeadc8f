# docker build --tag tierline:latest .
# docker build --tag tierline:cuda --target cuda .
FROM python:3.12-slim AS compiler
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/tierline

FROM compiler AS build
COPY . /source
RUN /opt/tierline/bin/pip install --no-cache-dir '/source[mpi]'

# PyPI's PyTorch brings CUDA's libraries, NCCL and Triton. Triton needs the compiler as it runs.
FROM compiler AS cuda
COPY . /source
RUN /opt/tierline/bin/pip install --no-cache-dir '/source[mpi,torch]'
ENV PATH=/opt/tierline/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --create-home --uid 1000 tierline
USER 1000
WORKDIR /home/tierline
CMD ["tierline", "--help"]

FROM python:3.12-slim
COPY --from=build /opt/tierline /opt/tierline
ENV PATH=/opt/tierline/bin:$PATH
RUN useradd --create-home --uid 1000 tierline
USER 1000
WORKDIR /home/tierline
CMD ["tierline", "--help"]
