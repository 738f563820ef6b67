# PyTorch for NVIDIA GPUs, with EFA. Build it with: scripts/build-image cuda
# torch brings its own CUDA libraries and NCCL. Keep the CUDA of TORCH_INDEX and of the base alike.
# CUDA 13 has no kernels for the V100 (p3): see docs/sagemaker.md.
ARG BASE_IMAGE=nvidia/cuda:13.0.2-base-ubuntu24.04

FROM ${BASE_IMAGE} AS system
COPY docker/steps /usr/local/share/image-steps
RUN /usr/local/share/image-steps/system.sh
ENV PATH=/opt/venv/bin:${PATH} LANG=C.UTF-8

FROM system AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM system
ARG EFA_VERSION=1.47.0
RUN /usr/local/share/image-steps/efa.sh "${EFA_VERSION}" /opt/amazon/ofi-nccl/lib
# The NCCL plugin loads libcudart by a name that only NVIDIA's devel images have.
RUN find /usr/local/cuda/lib64/ -name 'libcudart.so.*.*' -exec ln -sf {} /usr/local/cuda/lib64/libcudart.so \;
ENV PATH=/opt/amazon/openmpi/bin:/opt/amazon/efa/bin:${PATH} \
    LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/openmpi/lib:/opt/amazon/efa/lib:/usr/local/cuda/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu130
RUN pip install --no-cache-dir --index-url "${TORCH_INDEX}" "torch==${TORCH_VERSION}"

ARG PACKAGES=
COPY --from=wheel /wheel /tmp/wheel
# Naming torch again keeps PACKAGES from replacing it.
RUN pip install --no-cache-dir /tmp/wheel/*.whl mpi4py "torch==${TORCH_VERSION}" ${PACKAGES} \
    && rm -r /tmp/wheel
RUN ["trainlaunch", "doctor"]
ENV SAGEMAKER_TRAINING_MODULE=trainlaunch.training:main
# The exec form: a shell in between would swallow the stop signal.
ENTRYPOINT ["trainlaunch"]
CMD ["train"]
