# From the root of a clone:
#   docker build -f deploy/Dockerfile --target operator -t IMAGE .
#   docker build -f deploy/Dockerfile -t IMAGE .      a base for training images

ARG BASE=python:3.12-slim

# The operator never imports torch, so its image does without.
FROM ${BASE} AS operator
COPY LICENSE README.md pyproject.toml /tmp/shoal/
COPY src /tmp/shoal/src
RUN pip install --no-cache-dir click cryptography google-crc32c kubernetes msgspec psutil pyyaml \
    && pip install --no-cache-dir --no-deps /tmp/shoal
USER 65532
CMD ["shoal", "operator", "run"]

FROM ${BASE} AS training
# torch.compile needs a compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# GKE mounts the node's GPU driver here, and sets no variables.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64
COPY LICENSE README.md pyproject.toml /tmp/shoal/
COPY src /tmp/shoal/src
RUN pip install --no-cache-dir '/tmp/shoal[kubernetes]' \
    && useradd --uid 65532 --create-home trainer
USER 65532
WORKDIR /home/trainer
