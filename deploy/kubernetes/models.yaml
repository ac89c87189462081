# Any OpenAI-compatible server can take this Deployment's place. Keep the label and the port.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: models
spec:
  replicas: 2
  # A surge would wait for a GPU that may not be there.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  selector:
    matchLabels: {app: models}
  template:
    metadata:
      labels: {app: models}
    spec:
      # The preStop pause, then the default timeouts.shutdown.
      terminationGracePeriodSeconds: 80
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: engine
          image: tokenweir-engine
          args: [serve, --model, "hf:HuggingFaceTB/SmolLM2-360M-Instruct", --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Until DNS caches have expired and the proxies have resolved the name again.
            preStop:
              exec:
                command: [sleep, "40"]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: models
spec:
  clusterIP: None
  selector: {app: models}
  ports:
    - {name: http, port: 8000}
---
# The model servers ask for no key, so only the proxy may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: behind-tokenweir
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [models, redis]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: tokenweir}
