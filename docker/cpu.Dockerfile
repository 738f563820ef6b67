# PyTorch for CPUs. Build it with: scripts/build-image cpu
ARG BASE_IMAGE=ubuntu:24.04

FROM ${BASE_IMAGE} AS system
COPY docker/steps /usr/local/share/image-steps
RUN /usr/local/share/image-steps/system.sh
ENV PATH=/opt/venv/bin:${PATH} LANG=C.UTF-8

FROM system AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM system
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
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
