# From the root of a clone:
#   docker build -f deploy/Dockerfile --target operator -t IMAGE .
#   docker build -f deploy/Dockerfile -t IMAGE .      a base for training images

ARG BASE=python:3.12-slim

# Shoal with all that it needs but torch, which the operator never imports.
FROM ${BASE} AS without-torch
COPY LICENSE README.md pyproject.toml /tmp/shoal/
COPY examples /tmp/shoal/examples
COPY src /tmp/shoal/src
RUN python -c "import tomllib; project = tomllib.load(open('/tmp/shoal/pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['kubernetes'], sep='\n')" >/tmp/shoal/needs \
    && grep -v '^torch' /tmp/shoal/needs >/tmp/shoal/light \
    && pip install --no-cache-dir -r /tmp/shoal/light \
    && pip install --no-cache-dir --no-deps /tmp/shoal

FROM without-torch AS operator
USER 65532
CMD ["shoal", "operator", "run"]

FROM without-torch AS training
# torch.compile needs a compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# GKE mounts the node's GPU driver here, and sets no variables.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64
RUN pip install --no-cache-dir -r /tmp/shoal/needs && useradd --uid 65532 --create-home trainer
USER 65532
WORKDIR /home/trainer
