# One rdsd on each node. It needs the Secret rds-key: see docs/packages.md.
apiVersion: v1
kind: Namespace
metadata:
  name: rds
  labels:
    # For the node's network and its directories. No container is privileged.
    pod-security.kubernetes.io/enforce: privileged
---
# Its name stands for the address of every daemon.
apiVersion: v1
kind: Service
metadata:
  name: rdsd
  namespace: rds
spec:
  clusterIP: None
  # A daemon is ready only once it has joined, so it must find those that are not ready either.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: rdsd
  ports:
    - { name: rds, port: 16385, protocol: UDP }
    - { name: metrics, port: 9385 }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rdsd
  namespace: rds
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rdsd
  updateStrategy:
    type: RollingUpdate
    # The old daemon must let go of the port and the state before the new one starts.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  minReadySeconds: 5
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rdsd
    spec:
      # The state belongs to an address, and a pod's own would change at each update.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      tolerations:
        - operator: Exists
      containers:
        - name: rdsd
          image: rds:0.1.0
          args:
            - --addr=$(NODE_IP)
            - --join=rdsd.rds.svc
            - --key-file=/etc/rds/secret/key
            - --socket=/run/rds/rds.sock
            - --state-dir=/run/rdsd
            - --metrics=$(NODE_IP):9385 # With IPv6, [$(NODE_IP)]:9385
            - --log-format=json
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef: { fieldPath: status.hostIP }
          ports:
            - { name: rds, containerPort: 16385, protocol: UDP }
            - { name: metrics, containerPort: 9385 }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
          resources:
            # No limit: the daemon's quotas bound its memory, and make senders wait instead.
            requests: { cpu: 100m, memory: 128Mi }
          securityContext:
            # The kubelet makes the directories and the key root's, and rdsd accepts neither from
            # another owner, nor a key that fsGroup has opened to a group.
            runAsUser: 0
            runAsGroup: 0
            capabilities: { drop: [ALL] }
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: socket, mountPath: /run/rds }
            - { name: state, mountPath: /run/rdsd }
            - { name: key, mountPath: /etc/rds/secret, readOnly: true }
      volumes:
        - name: socket
          hostPath: { path: /run/rds, type: DirectoryOrCreate }
        # It outlives the pod but not the node, and applications do not see it.
        - name: state
          hostPath: { path: /run/rdsd, type: DirectoryOrCreate }
        - name: key
          secret: { secretName: rds-key, defaultMode: 256 } # 0400
