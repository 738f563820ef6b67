# For AWS CodeBuild, on an Ubuntu image. Turn on the project's privileged mode: the tests make
# network namespaces and run Docker. For the slow tests too, run `CI=true scripts/test full`.
version: 0.2

phases:
  install:
    runtime-versions:
      python: 3.11
  build:
    commands:
      - bash .ci/run
