image:
  # No image is published. The default is the name under which `make image` builds it, for nodes that have imported it.
  # `make push IMAGE=REGISTRY/NAME` pushes the image, and a copy of this chart that uses it, to your own registry.
  repository: localhost/gpuhotplug
  # If empty, the chart's appVersion.
  tag: ""
  # A digest such as sha256:..., which is used instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent

# Secrets in the release's namespace, as in [{name: my-registry}].
imagePullSecrets: []

# The daemon's settings, with the keys of config.toml. See docs/configuration.md.
# A change reaches the running daemons without a restart, unless it changes a path.
config: {}
  # log_level: debug
  # on_demand:
  #   oversubscription: 4
  # self_service:
  #   namespaces: [research]
  #   max_gpus_per_pod: 4

# The daemon runs on every node that matches one of these expressions, unless the node has the label
# gpuhotplug.io/daemonset=false.
gpuNodes:
  # NVIDIA's GPU Operator and GPU Feature Discovery
  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
  # Node Feature Discovery, by NVIDIA's PCI vendor ID
  - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
  - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
  - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
  # GKE, AKS, Karpenter on AWS, and the Cluster Autoscaler on AWS
  - {key: cloud.google.com/gke-accelerator, operator: Exists}
  - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}
  - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
  - {key: k8s.amazonaws.com/accelerator, operator: Exists}

# If set, these labels choose the nodes instead of gpuNodes.
nodeSelector: {}

# If set, this replaces the affinity that the chart builds from gpuNodes and gpuhotplug.io/daemonset.
affinity: {}

# The daemon must stay on a node for as long as any workload does, so it tolerates every taint.
tolerations:
  - operator: Exists

# There are no limits, because a throttled or killed daemon takes GPUs back late.
# On a node whose CPUs are all busy, a larger CPU request makes attaches faster.
resources:
  requests:
    cpu: 100m
    memory: 64Mi

# This keeps the daemon from being evicted or preempted before the pods that it serves.
priorityClassName: system-node-critical

updateStrategy:
  # Do not set maxSurge: only one daemon can run on a node, so a second pod would never become ready.
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%

# The URL of the API server. If empty, the daemon uses the Service `kubernetes`, from the node's network.
apiServer: ""

# Further environment variables for the daemon, such as HTTPS_PROXY.
extraEnv: []
podAnnotations: {}
podLabels: {}

# The timing of the probes. The pod is ready while the daemon has all its dependencies.
readinessProbe:
  periodSeconds: 10
  timeoutSeconds: 10
# The pod is restarted if the daemon's own loops make no progress for two minutes.
livenessProbe:
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: 3

# The objects that all nodes share: the same that `gpuhotplugctl setup` creates. If setup has created them
# already, these values have no effect. Turning one off later removes nothing, because Helm keeps the objects.
cluster:
  # Turn this off if you apply `gpuhotplugctl setup --print` yourself.
  create: true
  # The priority of slave pods. To change it later, first delete the PriorityClass gpuhotplug.
  priority: 1000000000
  # The admission policies that confine each daemon to its own node. They are left out before Kubernetes 1.30.
  admissionPolicies: true

# These two need the Prometheus Operator's CRDs.
podMonitor:
  # Unless config.metrics_address is set, this also serves metrics on port 9479 of every address of the node.
  # Metrics include pod names, and anyone who can reach the port can read them.
  enabled: false
  interval: 30s
  # The labels by which your Prometheus selects PodMonitors.
  labels: {}
prometheusRule:
  enabled: false
  # The labels by which your Prometheus selects rules.
  labels: {}

# A ConfigMap with the Grafana dashboard, for the sidecar of Grafana's Helm chart to load. See docs/cost.md.
grafanaDashboard:
  enabled: false
  # If empty, the release's namespace. Set it if the sidecar watches only Grafana's own namespace.
  namespace: ""
  # The labels by which the sidecar selects dashboards.
  labels:
    grafana_dashboard: "1"
  # For example, the annotation that tells Grafana's sidecar where in Grafana to put the dashboard.
  annotations: {}
