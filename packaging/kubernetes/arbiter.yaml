# One arbiter on each node.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: arachne-arbiter
spec:
  selector:
    matchLabels: {app: arachne-arbiter}
  template:
    metadata:
      labels: {app: arachne-arbiter}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9479"}
    spec:
      # It must see the threads of other pods.
      hostPID: true
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      containers:
        - name: arbiter
          # Built from packaging/Containerfile.
          image: arachne-arbiter:0.2.0
          # 11211 is the user in client.yaml.
          args: [serve, --boost, --boost-user=11211, "--cap=*:priority=4", "--metrics=:9479"]
          ports:
            - {name: metrics, containerPort: 9479}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 32Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [SYS_NICE]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: arachne, mountPath: /run/arachne}
      volumes:
        # The socket, and the journal, which must outlive the container.
        - name: arachne
          hostPath: {path: /run/arachne, type: DirectoryOrCreate}
