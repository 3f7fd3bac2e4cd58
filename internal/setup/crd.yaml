# The Go types are in internal/gpuattachment. There is no status subresource, so that one write is enough for each change.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuattachments.gpuhotplug.io
spec:
  group: gpuhotplug.io
  scope: Namespaced
  names: {kind: GPUAttachment, listKind: GPUAttachmentList, plural: gpuattachments, singular: gpuattachment, shortNames: [gpua]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Pod, type: string, jsonPath: .spec.podName}
        - {name: Container, type: string, jsonPath: .spec.container, priority: 1}
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: GPU, type: string, jsonPath: .status.gpu.uuid}
        - {name: Model, type: string, jsonPath: .status.gpu.name, priority: 1}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Source, type: string, jsonPath: .spec.source}
        # kubectl cannot show a date that is in the future.
        - {name: Expires, type: string, jsonPath: .status.expiresAt}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: One GPU that a pod has or waits for. The node's daemon writes it. Creating, editing or deleting it attaches and detaches nothing.
          type: object
          required: [spec]
          properties:
            spec:
              description: Who asked for the GPU.
              type: object
              required: [nodeName, podName, podUID, container, source]
              properties:
                nodeName: {type: string}
                podName: {type: string}
                podUID: {type: string, description: "The UID by which the kubelet knows the pod."}
                container: {type: string}
                resource: {type: string, description: "The extended resource, such as nvidia.com/gpu."}
                source: {type: string, description: "How the GPU was requested: socket, annotation or pod."}
            status:
              description: What has become of the request.
              type: object
              properties:
                state: {type: string, description: "One of waiting, reserving, granting, attached, waiting-for-container, waiting-for-gpu and revoking."}
                id: {type: string, description: "The ID of the attachment on its node."}
                message: {type: string, description: "What the pod waits for, or why it is losing the GPU."}
                attachedAt: {type: string, format: date-time}
                expiresAt: {type: string, format: date-time, description: "When the lease ends, if there is one."}
                gpu:
                  type: object
                  properties:
                    uuid: {type: string}
                    index: {type: integer, description: "The number that nvidia-smi shows on the node."}
                    minor: {type: integer, description: "The N of /dev/nvidiaN."}
                    name: {type: string}
                    busID: {type: string}
