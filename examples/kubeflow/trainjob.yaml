# For Kubeflow Trainer v2. It gives each pod PET_NNODES, PET_NODE_RANK, PET_NPROC_PER_NODE,
# PET_MASTER_ADDR and PET_MASTER_PORT, which stand for torchrun's options.
# A TrainJob cannot say what counts as a failure, so it comes with a runtime of its own.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: trainlaunch
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      # After an eviction, all pods start again. Any other failure ends the job, as trainlaunch has
      # already used the restarts that --max-restarts allows.
      failurePolicy:
        maxRestarts: 0
        rules:
          - name: stopped
            action: RestartJobSetAndIgnoreMaxRestarts
            onJobFailureReasons: [PodFailurePolicy]
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              # One pod's eviction stops the ranks of all pods, and each exits with 143.
              podFailurePolicy:
                rules:
                  - action: FailJob
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [143]}
              template:
                spec:
                  restartPolicy: Never
                  # This is above stop_grace (110 s), so that ranks can save. The default is 30.
                  terminationGracePeriodSeconds: 130
                  containers:
                    - name: node  # Kubeflow requires this name.
                      volumeMounts:
                        - {name: shared, mountPath: /shared}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    # It must be ReadWriteMany, for the checkpoints and every pod's record.
                    - {name: shared, persistentVolumeClaim: {claimName: train}}
                    # NCCL and data loaders need more than a container's 64 MB.
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {apiGroup: trainer.kubeflow.org, kind: TrainingRuntime, name: trainlaunch}
  trainer:
    image: registry.example.com/train:latest
    command: [trainlaunch, torchrun, --max-restarts, "2", --log-dir, /shared/logs, train.py]
    numNodes: 2
    resourcesPerNode:
      limits:
        nvidia.com/gpu: "8"
