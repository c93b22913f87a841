# An application that needs only /run/rds. The restricted Pod Security Standard forbids a hostPath in
# a pod, so the directory comes through a claim. Each namespace needs a volume and a claim like these.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: rds-socket-default
spec:
  # Each pod gets the directory of its own node.
  hostPath: { path: /run/rds, type: DirectoryOrCreate }
  accessModes: [ReadOnlyMany]
  capacity: { storage: 1Ki }
  storageClassName: ""
  claimRef: { namespace: default, name: rds-socket }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rds-socket
  namespace: default
spec:
  volumeName: rds-socket-default
  accessModes: [ReadOnlyMany]
  resources:
    requests: { storage: 1Ki }
  storageClassName: ""
---
apiVersion: v1
kind: Pod
metadata:
  name: ledger
  namespace: default
spec:
  containers:
    - name: ledger
      image: rds:0.1.0
      command: [rds-cli, recv, "0", --service, ledger]
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        capabilities: { drop: [ALL] }
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile: { type: RuntimeDefault }
      volumeMounts:
        # The directory and not the socket, which each daemon makes anew.
        - { name: rds, mountPath: /run/rds, readOnly: true }
  volumes:
    - name: rds
      persistentVolumeClaim: { claimName: rds-socket, readOnly: true }
