# Three nodes that share their limits and their queue. Push the Dockerfile's image and name it below, and create the
# Secret `paceline` with PACELINE_COUNTERS, PACELINE_QUEUE, PACELINE_SECRET and PACELINE_ADMIN_TOKEN.
apiVersion: v1
kind: ConfigMap
metadata:
  name: paceline
data:
  policy.toml: |
    preset = "ycloud"
    upstream.url = "http://api:3000"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline
spec:
  replicas: 3
  selector:
    matchLabels: { app: paceline }
  template:
    metadata:
      labels: { app: paceline }
    spec:
      # The drain delay and [server] shutdown_timeout, with room to spare.
      terminationGracePeriodSeconds: 40
      # Otherwise the Service below would put variables that begin with PACELINE_ into the pods.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: paceline
          image: paceline:0.1.0
          args: [serve, /etc/paceline/policy.toml, --watch, --admin=0.0.0.0:8081, --drain-delay=5s, --log-format=json]
          envFrom:
            - secretRef: { name: paceline }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 8081 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: policy, mountPath: /etc/paceline }
            - { name: state, mountPath: /var/lib/paceline }
      volumes:
        - name: policy
          configMap: { name: paceline }
        # Only because both stores are shared. A lone node needs a volume that outlives its pod.
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: paceline
spec:
  selector: { app: paceline }
  ports:
    - { name: http, port: 80, targetPort: http }
