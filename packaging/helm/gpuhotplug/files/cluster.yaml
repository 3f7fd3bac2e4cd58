---
apiVersion: scheduling.k8s.io/v1
description: For the pods that reserve hot-plugged GPUs. They preempt nothing.
kind: PriorityClass
metadata:
  name: gpuhotplug
preemptionPolicy: Never
value: 1000000000
---
apiVersion: v1
kind: Namespace
metadata:
  annotations:
    openshift.io/node-selector: ""
  labels:
    pod-security.kubernetes.io/enforce: restricted
  name: gpuhotplug
spec: {}
---
apiVersion: v1
kind: Namespace
metadata:
  labels:
    pod-security.kubernetes.io/enforce: privileged
  name: gpuhotplug-system
spec: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuattachments.gpuhotplug.io
spec:
  group: gpuhotplug.io
  names:
    kind: GPUAttachment
    listKind: GPUAttachmentList
    plural: gpuattachments
    shortNames:
    - gpua
    singular: gpuattachment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.podName
      name: Pod
      type: string
    - jsonPath: .spec.container
      name: Container
      priority: 1
      type: string
    - jsonPath: .spec.nodeName
      name: Node
      type: string
    - jsonPath: .status.gpu.uuid
      name: GPU
      type: string
    - jsonPath: .status.gpu.name
      name: Model
      priority: 1
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .spec.source
      name: Source
      type: string
    - jsonPath: .status.expiresAt
      name: Expires
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One GPU that a pod has or waits for. The node's daemon writes
          it. Creating, editing or deleting it attaches and detaches nothing.
        properties:
          spec:
            description: Who asked for the GPU.
            properties:
              container:
                type: string
              nodeName:
                type: string
              podName:
                type: string
              podUID:
                description: The UID by which the kubelet knows the pod.
                type: string
              resource:
                description: The extended resource, such as nvidia.com/gpu.
                type: string
              source:
                description: 'How the GPU was requested: socket, annotation or pod.'
                type: string
            required:
            - nodeName
            - podName
            - podUID
            - container
            - source
            type: object
          status:
            description: What has become of the request.
            properties:
              attachedAt:
                format: date-time
                type: string
              expiresAt:
                description: When the lease ends, if there is one.
                format: date-time
                type: string
              gpu:
                properties:
                  busID:
                    type: string
                  index:
                    description: The number that nvidia-smi shows on the node.
                    type: integer
                  minor:
                    description: The N of /dev/nvidiaN.
                    type: integer
                  name:
                    type: string
                  uuid:
                    type: string
                type: object
              id:
                description: The ID of the attachment on its node.
                type: string
              message:
                description: What the pod waits for, or why it is losing the GPU.
                type: string
              state:
                description: One of waiting, reserving, granting, attached, waiting-for-container,
                  waiting-for-gpu and revoking.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuhotplug-attachments
spec:
  failurePolicy: Fail
  matchConditions:
  - expression: request.userInfo.username.startsWith('system:serviceaccount:gpuhotplug-system:')
    name: by-a-daemon
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
    - apiGroups:
      - gpuhotplug.io
      apiVersions:
      - '*'
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - gpuattachments
      scope: '*'
  validations:
  - expression: 'variables.account == ''gpuhotplugd'' ? (request.userInfo.?extra[?''authentication.kubernetes.io/node-name''].orValue([])
      == [variables.node]) : (size(variables.node) <= 248 ? variables.account == ''node-''
      + variables.node : variables.account.startsWith((''node-'' + variables.node).substring(0,
      199)))'
    message: a node may touch only its own GPUAttachments
    reason: Forbidden
  - expression: 'object == null || object.spec.nodeName == variables.node && (size(variables.node)
      <= 63 ? variables.label == variables.node : variables.label.startsWith(variables.node.substring(0,
      46)))'
    message: a GPUAttachment names its node, and is labelled with it
    reason: Forbidden
  variables:
  - expression: request.userInfo.username.substring(40)
    name: account
  - expression: '(request.operation == ''CREATE'' ? object : oldObject).spec.nodeName'
    name: node
  - expression: 'object == null ? '''' : object.metadata.?labels[?''gpuhotplug.io/node''].orValue('''')'
    name: label
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuhotplug-attachments
spec:
  policyName: gpuhotplug-attachments
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuhotplug-claims
spec:
  failurePolicy: Fail
  matchConditions:
  - expression: request.userInfo.username.startsWith('system:serviceaccount:gpuhotplug-system:')
    name: by-a-daemon
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
    - apiGroups:
      - resource.k8s.io
      apiVersions:
      - '*'
      operations:
      - CREATE
      resources:
      - resourceclaims
      scope: '*'
  validations:
  - expression: request.namespace == 'gpuhotplug'
    message: a node may create ResourceClaims only in namespace gpuhotplug
    reason: Forbidden
  - expression: 'variables.account == ''gpuhotplugd'' ? (request.userInfo.?extra[?''authentication.kubernetes.io/node-name''].orValue([])
      == [variables.node]) : (size(variables.node) <= 248 ? variables.account == ''node-''
      + variables.node : variables.account.startsWith((''node-'' + variables.node).substring(0,
      199)))'
    message: a node may create only its own ResourceClaims
    reason: Forbidden
  - expression: 'size(variables.node) <= 63 ? variables.label == variables.node :
      variables.label.startsWith(variables.node.substring(0, 46))'
    message: a slave pod's claim is labelled with its node
    reason: Forbidden
  - expression: variables.owners.map(o, [o.apiVersion, o.kind]) == [['v1', 'Pod']]
    message: a slave pod's claim is owned by that pod alone
    reason: Forbidden
  - expression: variables.owners.all(o, !o.name.contains('.') && object.metadata.name
      == o.name + '.' + variables.label.replace('.-', '--'))
    message: a slave pod's claim is named after that pod and its node
    reason: Forbidden
  - expression: size(object.metadata.?finalizers.orValue([])) == 0
    message: a slave pod's claim has no finalizers
    reason: Forbidden
  - expression: size(variables.requests) == 1 && variables.requests[0].?exactly.?allocationMode.orValue('')
      == 'ExactCount'
    message: a slave pod's claim has one request, for an exact count
    reason: Forbidden
  - expression: variables.requests.all(r, !r.?exactly.?adminAccess.orValue(false))
    message: a slave pod's claim has no adminAccess
    reason: Forbidden
  - expression: variables.requests.all(r, size(r.?exactly.?tolerations.orValue([]))
      == 0)
    message: a slave pod's claim has no tolerations
    reason: Forbidden
  - expression: size(object.spec.?devices.?config.orValue([])) == 0
    message: a slave pod's claim has no config
    reason: Forbidden
  variables:
  - expression: request.userInfo.username.substring(40)
    name: account
  - expression: 'request.operation == ''CREATE'' ? object : oldObject'
    name: subject
  - expression: variables.subject.metadata.?labels[?'gpuhotplug.io/node'].orValue('')
    name: label
  - expression: variables.subject.metadata.?annotations[?'gpuhotplug.io/node'].orValue(variables.label)
    name: node
  - expression: object.metadata.?ownerReferences.orValue([])
    name: owners
  - expression: 'object.spec.devices.requests == null ? [] : object.spec.devices.requests'
    name: requests
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuhotplug-claims
spec:
  policyName: gpuhotplug-claims
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuhotplug-descheduler
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: In
        values:
        - gpuhotplug
    objectSelector: {}
    resourceRules:
    - apiGroups:
      - ""
      apiVersions:
      - v1
      operations:
      - CREATE
      resources:
      - pods/eviction
      scope: '*'
  validations:
  - expression: '!request.userInfo.username.contains(''descheduler'')'
    message: a slave pod cannot move to another node, and evicting it takes a GPU
      from a running pod
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuhotplug-descheduler
spec:
  policyName: gpuhotplug-descheduler
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuhotplug-priority
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - gpuhotplug
    objectSelector: {}
    resourceRules:
    - apiGroups:
      - ""
      apiVersions:
      - v1
      operations:
      - CREATE
      resources:
      - pods
      scope: '*'
  validations:
  - expression: object.spec.?priorityClassName.orValue('') != 'gpuhotplug'
    message: 'PriorityClass gpuhotplug is for the pods that reserve hot-plugged GPUs:
      use another'
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuhotplug-priority
spec:
  policyName: gpuhotplug-priority
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuhotplug-slave-pods
spec:
  failurePolicy: Fail
  matchConditions:
  - expression: request.userInfo.username.startsWith('system:serviceaccount:gpuhotplug-system:')
    name: by-a-daemon
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: In
        values:
        - gpuhotplug
    objectSelector: {}
    resourceRules:
    - apiGroups:
      - ""
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      - DELETE
      resources:
      - pods
      scope: '*'
  validations:
  - expression: 'variables.account == ''gpuhotplugd'' ? (request.userInfo.?extra[?''authentication.kubernetes.io/node-name''].orValue([])
      == [variables.node]) : (size(variables.node) <= 248 ? variables.account == ''node-''
      + variables.node : variables.account.startsWith((''node-'' + variables.node).substring(0,
      199)))'
    message: a node may touch only its own slave pods
    reason: Forbidden
  - expression: 'request.operation != ''CREATE'' || (size(variables.node) <= 63 ?
      variables.label == variables.node : variables.label.startsWith(variables.node.substring(0,
      46)))'
    message: a slave pod is labelled with its node
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (object.metadata.?ownerReferences.orValue([]).map(o,
      [o.kind, o.name]) == [['Node', variables.node]])
    message: a slave pod is owned by its node
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (object.spec.?nodeName.orValue('')
      == '' && object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.hasValue()
      && object.spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms.all(t,
      t.?matchFields.orValue([]).exists(f, f.key == 'metadata.name' && f.operator
      == 'In' && f.values == [variables.node])))
    message: a slave pod goes through the scheduler to its own node
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!object.spec.?priorityClassName.orValue('').startsWith('system-'))
    message: a slave pod has none of the system's PriorityClasses
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (object.spec.?serviceAccountName.orValue('default')
      == 'default' && !object.spec.?automountServiceAccountToken.orValue(true))
    message: a slave pod gets no service account token
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (object.spec.containers.exists(c,
      c.name == 'reservation') && (size(object.spec.containers) == 1 || variables.tracked
      && variables.sentContainers.all(s, s.all(key, key == 'k:{"name":"reservation"}'))))
    message: a slave pod has one container, reservation
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?securityContext.?allowPrivilegeEscalation.orValue(true))
    message: a slave pod cannot gain privileges
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (variables.container.?env.orValue([]).all(e,
      !e.?valueFrom.?secretKeyRef.hasValue()) || variables.tracked && !variables.sentContainer.exists(s,
      s[?'f:env'].hasValue()))
    message: a slave pod reads no Secret
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (object.spec.?resourceClaims.orValue([]).all(c,
      c.name == 'gpu' && !object.metadata.name.contains('.') && dyn(c).?resourceClaimName.orValue('')
      == object.metadata.name + '.' + variables.label.replace('.-', '--') || variables.tracked
      && !variables.sentSpec.exists(s, s[?'f:resourceClaims'][?('k:{"name":"' + c.name
      + '"}')].hasValue())))
    message: a slave pod uses only its own ResourceClaim, and no template
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (variables.container.?lifecycle.?preStop.?exec.?command.orValue([])
      == ['/proc/1/exe'] || !variables.container.?lifecycle.?preStop.?exec.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:lifecycle'][?'f:preStop'][?'f:exec'].hasValue()))
    message: a slave pod has no lifecycle.preStop.exec other than /proc/1/exe
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!object.spec.?initContainers.hasValue()
      || variables.tracked && !variables.sentSpec.exists(s, s[?'f:initContainers'].hasValue()))
    message: a slave pod has no initContainers
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!object.spec.?volumes.hasValue()
      || variables.tracked && !variables.sentSpec.exists(s, s[?'f:volumes'].hasValue()))
    message: a slave pod has no volumes
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!object.spec.?imagePullSecrets.hasValue()
      || variables.tracked && !variables.sentSpec.exists(s, s[?'f:imagePullSecrets'].hasValue()))
    message: a slave pod has no imagePullSecrets
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!object.spec.?hostNetwork.hasValue()
      || variables.tracked && !variables.sentSpec.exists(s, s[?'f:hostNetwork'].hasValue()))
    message: a slave pod has no hostNetwork
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!object.spec.?hostPID.hasValue()
      || variables.tracked && !variables.sentSpec.exists(s, s[?'f:hostPID'].hasValue()))
    message: a slave pod has no hostPID
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!object.spec.?hostIPC.hasValue()
      || variables.tracked && !variables.sentSpec.exists(s, s[?'f:hostIPC'].hasValue()))
    message: a slave pod has no hostIPC
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!object.spec.?affinity.?podAntiAffinity.hasValue()
      || variables.tracked && !variables.sentSpec.exists(s, s[?'f:affinity'][?'f:podAntiAffinity'].hasValue()))
    message: a slave pod has no affinity.podAntiAffinity
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?command.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:command'].hasValue()))
    message: a slave pod has no command
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?args.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:args'].hasValue()))
    message: a slave pod has no args
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?envFrom.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:envFrom'].hasValue()))
    message: a slave pod has no envFrom
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?ports.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:ports'].hasValue()))
    message: a slave pod has no ports
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?livenessProbe.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:livenessProbe'].hasValue()))
    message: a slave pod has no livenessProbe
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?readinessProbe.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:readinessProbe'].hasValue()))
    message: a slave pod has no readinessProbe
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?startupProbe.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:startupProbe'].hasValue()))
    message: a slave pod has no startupProbe
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?lifecycle.?postStart.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:lifecycle'][?'f:postStart'].hasValue()))
    message: a slave pod has no lifecycle.postStart
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?lifecycle.?preStop.?httpGet.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:lifecycle'][?'f:preStop'][?'f:httpGet'].hasValue()))
    message: a slave pod has no lifecycle.preStop.httpGet
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?securityContext.?privileged.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:securityContext'][?'f:privileged'].hasValue()))
    message: a slave pod has no securityContext.privileged
    reason: Forbidden
  - expression: request.operation != 'CREATE' || (!variables.container.?securityContext.?capabilities.?add.hasValue()
      || variables.tracked && !variables.sentContainer.exists(s, s[?'f:securityContext'][?'f:capabilities'][?'f:add'].hasValue()))
    message: a slave pod has no securityContext.capabilities.add
    reason: Forbidden
  - expression: request.operation != 'UPDATE' || (object.spec == oldObject.spec)
    message: a slave pod's spec cannot be changed
    reason: Forbidden
  - expression: request.operation != 'UPDATE' || (object.metadata.?labels[?'gpuhotplug.io/node'].orValue('')
      == variables.label && object.metadata.?annotations[?'gpuhotplug.io/node'].orValue(variables.label)
      == variables.node && object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]))
    message: a slave pod's node and owner cannot be changed
    reason: Forbidden
  variables:
  - expression: request.userInfo.username.substring(40)
    name: account
  - expression: 'request.operation == ''CREATE'' ? object : oldObject'
    name: subject
  - expression: variables.subject.metadata.?labels[?'gpuhotplug.io/node'].orValue('')
    name: label
  - expression: variables.subject.metadata.?annotations[?'gpuhotplug.io/node'].orValue(variables.label)
    name: node
  - expression: object.metadata.?managedFields.orValue([]).map(m, dyn(m).?fieldsV1[?'f:spec'].orValue({}))
    name: sentSpec
  - expression: variables.sentSpec.map(s, s[?'f:containers'].orValue({}))
    name: sentContainers
  - expression: variables.sentContainers.map(s, s[?'k:{"name":"reservation"}'].orValue({}))
    name: sentContainer
  - expression: size(variables.sentSpec) > 0
    name: tracked
  - expression: object.spec.containers.filter(c, c.name == 'reservation')[0]
    name: container
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuhotplug-slave-pods
spec:
  policyName: gpuhotplug-slave-pods
  validationActions:
  - Deny
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuhotplug
  namespace: gpuhotplug
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - create
  - get
  - list
  - watch
  - patch
  - delete
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaims
  verbs:
  - create
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuhotplug
  namespace: gpuhotplug
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpuhotplug
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:serviceaccounts:gpuhotplug-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuhotplug:self-service
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - namespaces
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
  name: gpuhotplug:view
rules:
- apiGroups:
  - gpuhotplug.io
  resources:
  - gpuattachments
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  annotations:
    gpuhotplug.io/revision: "7"
  name: gpuhotplug
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - get
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - get
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ""
  resourceNames:
  - gpuhotplug
  resources:
  - namespaces
  verbs:
  - get
- apiGroups:
  - gpuhotplug.io
  resources:
  - gpuattachments
  verbs:
  - create
  - list
  - watch
  - update
  - delete
- apiGroups:
  - ""
  resources:
  - resourcequotas
  verbs:
  - list
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceclaims
  verbs:
  - get
- apiGroups:
  - resource.k8s.io
  resources:
  - deviceclasses
  verbs:
  - get
- apiGroups:
  - resource.k8s.io
  resources:
  - resourceslices
  verbs:
  - list
  - watch
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-attachments
  resources:
  - validatingadmissionpolicies
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-attachments
  resources:
  - validatingadmissionpolicybindings
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-claims
  resources:
  - validatingadmissionpolicies
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-claims
  resources:
  - validatingadmissionpolicybindings
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-descheduler
  resources:
  - validatingadmissionpolicies
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-descheduler
  resources:
  - validatingadmissionpolicybindings
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-priority
  resources:
  - validatingadmissionpolicies
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-priority
  resources:
  - validatingadmissionpolicybindings
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-slave-pods
  resources:
  - validatingadmissionpolicies
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - gpuhotplug-slave-pods
  resources:
  - validatingadmissionpolicybindings
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuhotplug
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpuhotplug
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:serviceaccounts:gpuhotplug-system
