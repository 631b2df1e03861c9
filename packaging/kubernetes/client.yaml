# Stock memcached as the arbiter's client. A program that is built on Arachne needs only the volume
# "arachne": it has no use for the wrapper, or for the init container that copies that in.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: memcached
spec:
  selector:
    matchLabels: {app: memcached}
  template:
    metadata:
      labels: {app: memcached}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 11211, runAsGroup: 11211}
      # A new replica should go where there are more cores.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: memcached}
      initContainers:
        - name: wrapper
          image: arachne-arbiter:0.2.0
          command: [cp, /usr/bin/arachne-arbiter, /wrapper]
          volumeMounts:
            - {name: wrapper, mountPath: /wrapper}
      containers:
        - name: memcached
          image: memcached:1.6
          command: [/wrapper/arachne-arbiter, run, --min-cores=1, --, memcached]
          ports:
            - {name: memcached, containerPort: 11211}
          resources:
            requests: {cpu: "1", memory: 128Mi}
            limits: {cpu: "2", memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: arachne, mountPath: /run/arachne, readOnly: true}
            - {name: wrapper, mountPath: /wrapper, readOnly: true}
      volumes:
        - name: arachne
          hostPath: {path: /run/arachne, type: DirectoryOrCreate}
        - name: wrapper
          emptyDir: {}
