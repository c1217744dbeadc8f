# docker build --tag tierline:latest .
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN python -m venv /opt/tierline && /opt/tierline/bin/pip install --no-cache-dir '/source[mpi]'

FROM python:3.12-slim
COPY --from=build /opt/tierline /opt/tierline
ENV PATH=/opt/tierline/bin:$PATH
RUN useradd --create-home --uid 1000 tierline
USER 1000
WORKDIR /home/tierline
CMD ["tierline", "--help"]
