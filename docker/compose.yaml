# Trains the demo on two hosts, with the files and folders that SageMaker would give them:
#     cd docker && docker compose up
# The model lands in output/model. Ctrl-C saves a checkpoint, and the next `up` goes on from it.

x-host: &host
  image: ${IMAGE:-trainlaunch:demo}
  pull_policy: never
  command: train
  stop_grace_period: 120s  # As on SageMaker.
  shm_size: 1g

services:
  algo-1:
    <<: *host
    build:
      context: ..
      dockerfile: docker/cpu.Dockerfile
      args:
        PACKAGES: scikit-learn
    volumes:
      - ./demo/algo-1.json:/opt/ml/input/config/resourceconfig.json:ro
      - ./demo/hyperparameters.json:/opt/ml/input/config/hyperparameters.json:ro
      - ../examples/digits:/opt/ml/code:ro
      - ${OUTPUT:-./output}/model:/opt/ml/model
      - ${OUTPUT:-./output}/checkpoints:/opt/ml/checkpoints

  algo-2:
    <<: *host
    depends_on: [algo-1]  # For the image that it builds.
    volumes:
      - ./demo/algo-2.json:/opt/ml/input/config/resourceconfig.json:ro
      - ./demo/hyperparameters.json:/opt/ml/input/config/hyperparameters.json:ro
      - ../examples/digits:/opt/ml/code:ro
