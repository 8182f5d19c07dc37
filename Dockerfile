# The Tailrace image (the last stage), and the S3 server that docker-compose.yml runs beside it.
#
# Invariant: both run as any user but root, on a read-only root file system.

FROM python:3.14.8-slim-trixie AS base
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /var/lib/tailrace --no-create-home tailrace \
 && install --directory --owner tailrace --group tailrace \
    /var/lib/tailrace /var/lib/passwords /var/lib/s3 /work
# By default Numba's compiled code is only good for the very model of CPU that built the image.
ENV NUMBA_CPU_NAME=generic
ENV PATH=/opt/tailrace/bin:$PATH
ENV PYTHONUNBUFFERED=1
ENV TAILRACE_HOME=/var/lib/tailrace

# MinIO no longer publishes images. This is the static binary that the tests run against.
FROM mambaorg/micromamba:2.3.3 AS minio
RUN micromamba install --yes --name base --override-channels --channel conda-forge \
    minio-server=2025.01.20.14.49.07

FROM base AS s3
COPY --from=minio /opt/conda/bin/minio /usr/local/bin/
USER 10001:10001
ENTRYPOINT ["minio"]

FROM base AS build
ARG EXTRAS=delta,kafka,kubernetes,mysql,postgres,zookeeper
WORKDIR /source
COPY . .
RUN python -m venv /opt/installer \
 && /opt/installer/bin/pip install --quiet --constraint constraints.txt uv \
 && python -m venv --without-pip /opt/tailrace \
 && /opt/installer/bin/uv pip install --quiet --no-cache --python /opt/tailrace/bin/python \
    --compile-bytecode --constraint constraints.txt ".[$EXTRAS]"
RUN python -m tailrace.kernels compile

FROM base AS tailrace
COPY --from=build /opt/tailrace /opt/tailrace
# These go where any user can write: kernels that were not compiled in, and uv's downloads.
ENV NUMBA_CACHE_DIR=/tmp/kernels
ENV UV_CACHE_DIR=/tmp/uv
USER 10001:10001
WORKDIR /work
EXPOSE 6123 8081
ENTRYPOINT ["tailrace"]
CMD ["--help"]
