# For Kubeflow's training operator 1.9. It gives each pod PET_NNODES, PET_NODE_RANK,
# PET_NPROC_PER_NODE, PET_MASTER_ADDR and PET_MASTER_PORT, which stand for torchrun's options.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # Pods that were stopped exit 143. ExitCode replaces them, and fails the job on a code
      # below 128. It also replaces pods whose rank died of a signal, however often that happens.
      restartPolicy: ExitCode
      template: &pod
        spec:
          # Above stop_grace (110 s), so that ranks can finish saving.
          terminationGracePeriodSeconds: 130
          containers:
            - name: pytorch  # The operator requires this name.
              image: registry.example.com/train:latest
              command: [trainlaunch, torchrun, --log-dir, /logs/train, train.py]
              resources:
                limits:
                  nvidia.com/gpu: 8
              volumeMounts:
                - {name: logs, mountPath: /logs}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            # ReadWriteMany, so that the report finds every pod's record in one folder.
            - {name: logs, persistentVolumeClaim: {claimName: train-logs}}
            # NCCL and data loaders need more than a container's 64 MB.
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 1
      restartPolicy: ExitCode
      template: *pod
