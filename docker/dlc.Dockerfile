# Upgrades an AWS Deep Learning Container, or any image with PyTorch and pip. Build it with:
#     scripts/build-image dlc --build-arg BASE_IMAGE=...
ARG BASE_IMAGE=public.ecr.aws/deep-learning-containers/pytorch-training:2.10.0-gpu-py313-cu130-ubuntu22.04-sagemaker
FROM ${BASE_IMAGE}
COPY . /tmp/trainlaunch
RUN python -m pip install --no-cache-dir /tmp/trainlaunch && rm -r /tmp/trainlaunch
ENV SAGEMAKER_TRAINING_MODULE=trainlaunch.training:main
RUN ["trainlaunch", "doctor"]
# In place of AWS's bash wrapper, which swallows the stop signal.
ENTRYPOINT ["trainlaunch"]
CMD ["train"]
