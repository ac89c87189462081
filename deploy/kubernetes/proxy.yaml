apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenweir
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: tokenweir}
  template:
    metadata:
      labels: {app: tokenweir}
    spec:
      # The preStop pause, then timeouts.shutdown, then time for plugins to close.
      terminationGracePeriodSeconds: 140
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: tokenweir}
      containers:
        - name: tokenweir
          image: tokenweir
          args: [serve, /etc/tokenweir/config.yaml, --watch]
          envFrom:
            - secretRef: {name: tokenweir}
          ports:
            - {name: http, containerPort: 8000}
          # /health is 503 while no backend is ready. That must hold back a new pod, but not
          # restart the running ones or take them out of the Service: they answer clients with a
          # reason, and carry on when a backend returns. So only the first probe asks for it.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
          livenessProbe:
            # The kernel accepts connections for a process that hangs, so wait for an answer.
            # Any will do: without a key, this one is a 401 that involves no backend.
            exec:
              command:
                - python
                - -Sc
                - |
                  from http.client import HTTPConnection
                  proxy = HTTPConnection("127.0.0.1", 8000, timeout=8)
                  proxy.request("HEAD", "/metrics")
                  proxy.getresponse()
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            # SIGTERM closes the port at once, and nodes take a moment to stop sending to it.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The whole folder: a file mounted with subPath is never updated.
            - {name: config, mountPath: /etc/tokenweir, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: tokenweir}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenweir
spec:
  selector: {app: tokenweir}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenweir
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tokenweir}
