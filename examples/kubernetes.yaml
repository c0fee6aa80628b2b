# The kubelet restarts the container when the probe fails, which it does only where `--action stop`
# would act. The image needs wedgewatch in the server's own environment.
apiVersion: v1
kind: Pod
metadata:
  name: llm-server
spec:
  containers:
    - name: server
      image: my-vllm-with-wedgewatch
      command: [wedgewatch, run, --job, llm-server, --, vllm, serve, /models/my-model]
      env:
        # The probe inherits these, and so looks at this job alone.
        - {name: WEDGEWATCH_RUN_DIR, value: /dev/shm/wedgewatch}
        - {name: WEDGEWATCH_SPECIMEN_DIR, value: /specimens}
      livenessProbe:
        exec:
          command: [wedgewatch, check, --probe, --deadline, "25"]
        periodSeconds: 30
        # Longer than --deadline: to the kubelet, a probe that times out has failed.
        timeoutSeconds: 30
        # The second failure restarts it, which leaves the capture time to finish.
        failureThreshold: 2
      resources:
        limits:
          nvidia.com/gpu: 2
      securityContext:
        capabilities:
          add: [SYS_PTRACE] # for py-spy; the rings work without it
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        - {name: specimens, mountPath: /specimens}
  volumes:
    - name: shm
      emptyDir: {medium: Memory}
    - name: specimens # outlives a restart of the container; use a claim to outlive the pod
      emptyDir: {}
