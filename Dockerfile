# docker build -t polytag .                             for NVIDIA GPUs, with all commands
# docker build -t polytag --build-arg EXTRAS=buckets .  for CPUs
FROM python:3.11-slim

# The gpu extra brings CUDA, cuDNN and NCCL as wheels. Only the driver comes from the host.
ARG EXTRAS=gpu,buckets,onnx,litert,serve
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PYTHONUNBUFFERED=1

COPY . /source
RUN pip install --no-cache-dir "/source[${EXTRAS}]"

WORKDIR /work
ENTRYPOINT ["polytag"]
CMD ["--help"]
