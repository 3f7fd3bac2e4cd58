# The classes that the chart of NVIDIA's DRA driver installs for GPUs.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.nvidia.com}
spec:
  extendedResourceName: nvidia.com/gpu # The API server drops this field without the gate DRAExtendedResource.
  selectors:
  - cel: {expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'"}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: mig.nvidia.com}
spec:
  selectors:
  - cel: {expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'"}
---
# On a busy machine a kubelet can ask for a pod's claim before the Node authorizer knows that the pod is bound.
# The kubelet is then refused, and tries again only after a minute. This role avoids that race.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "test-node:read-claims"}
rules:
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "test-node:read-claims"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "test-node:read-claims"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
