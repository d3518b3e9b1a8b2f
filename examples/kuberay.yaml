# An autoscaling Ray cluster on Kubernetes, for mobula. It needs the KubeRay operator, 1.5.1 or later.
# See docs/clusters.md.
#
# In a checkout of mobula, build an image, push it, and put its name in place of registry.example.com/mobula:
#
#   python -m build --wheel
#   docker build -t registry.example.com/mobula -f - dist <<'END'
#   FROM python:3.11-slim-bookworm
#   RUN apt-get update && apt-get install -y bubblewrap git wget
#   COPY *.whl /wheels/
#   RUN pip install /wheels/*.whl 'ray[default]'
#   END
#
#   kubectl apply -f examples/kuberay.yaml
#   head=$(kubectl get pod -o name -l ray.io/cluster=mobula,ray.io/node-type=head)
#   kubectl cp my-project ${head#pod/}:/data/my-project
#   kubectl exec -it $head -- bash
#   export OPENAI_API_KEY=...; mobula run /data/my-project/job.yaml

# For the journal and for workspaces. It outlives the head. Use block storage: the journal must not be on NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mobula-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mobula
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token} # the operator keeps the token in a Secret, and gives it to every pod
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2 # the one that reads labels
    idleTimeoutSeconds: 300

  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # so that it hosts only the sessions that no other node can
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: ray
            image: registry.example.com/mobula
            # bubblewrap makes namespaces and mounts /proc, which a container's defaults forbid. Without this,
            # agents are not offered `bash`, and a job with a `check` is refused.
            securityContext: {privileged: true}
            env:
              - {name: MOBULA_HOME, value: /data/mobula}
            resources:
              requests: {cpu: "4", memory: 8Gi}
              limits: {cpu: "4", memory: 8Gi}
            volumeMounts:
              - {name: data, mountPath: /data}
        volumes:
          - name: data
            persistentVolumeClaim: {claimName: mobula-data}

  # Add a group for each ceiling that needs machines of its own, with a nodeSelector that keeps it on them.
  workerGroupSpecs:
    - groupName: confidential
      labels: {mobula/ceiling: CONFIDENTIAL}
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: registry.example.com/mobula
              securityContext: {privileged: true} # only for the shell of a worktree fleet
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
