# Prometheus rules for gpuhotplugd. They expect its scrape job to be named gpuhotplug.
groups:
  # dcgm-exporter attributes a hot-plugged GPU to its slave pod. These rules relabel its metrics with the pod that uses the GPU.
  # Each pod that shares a GPU gets the whole GPU's value. MIG devices are left out, because dcgm-exporter reports their parent's UUID.
  - name: gpuhotplug-usage
    rules:
      - record: attachment:gpu_utilization:percent
        expr: |
          gpuhotplug_attachment_info * on (uuid) group_left ()
            max by (uuid) (label_replace(DCGM_FI_DEV_GPU_UTIL, "uuid", "$1", "UUID", "(.+)"))
      - record: attachment:gpu_memory_used:mebibytes
        expr: |
          gpuhotplug_attachment_info * on (uuid) group_left ()
            max by (uuid) (label_replace(DCGM_FI_DEV_FB_USED, "uuid", "$1", "UUID", "(.+)"))

  - name: gpuhotplug-alerts
    rules:
      - alert: GPUHotplugDown
        expr: up{job="gpuhotplug"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "gpuhotplugd on {{ $labels.instance }} does not respond, so nothing takes GPUs back there"
          description: "See `systemctl status gpuhotplugd` on the node."
      - alert: GPUHotplugComponentDown
        expr: gpuhotplug_component_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "gpuhotplugd on {{ $labels.instance }} cannot use its {{ $labels.component }}"
          description: "Run `gpuhotplugctl doctor` on the node."
      - alert: GPUHotplugGPUUnavailable
        expr: gpuhotplug_gpus{state="unavailable"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPUs on {{ $labels.instance }} do not respond, or are not advertised by the device plugin or DRA driver"
          description: "See `gpuhotplugctl gpus` and dmesg on the node."
      - alert: GPUHotplugAttachmentStuck
        expr: gpuhotplug_attachments{state=~"granting|waiting-for-gpu|revoking|releasing"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "An attachment on {{ $labels.instance }} is stuck in the state {{ $labels.state }}"
          description: "See `gpuhotplugctl list` and `gpuhotplugctl events` on the node."
      - alert: GPUHotplugGPUTaken
        expr: increase(gpuhotplug_notices_total{reason="GPUTaken"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A hot-plugged GPU on {{ $labels.instance }} went to another pod, and its holders were killed"
          description: "Find out what force-deletes slave pods."
      - alert: GPUHotplugRequestsFail
        expr: increase(gpuhotplug_operations_total{outcome=~"internal|denied|unavailable"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Calls of {{ $labels.method }} on {{ $labels.instance }} fail as {{ $labels.outcome }}"
          description: "See `journalctl -u gpuhotplugd | grep audit=true` on the node."
      - alert: GPUHotplugRequestsWait
        expr: gpuhotplug_waiting_requests > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Requests for GPUs on {{ $labels.instance }} have been waiting for 30 minutes without a break"
          description: "Run `gpuhotplugctl status` on the node to see what they wait for."
      - alert: GPUHotplugChargebackUnwritten
        expr: gpuhotplug_chargeback_unwritten_records > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Chargeback records on {{ $labels.instance }} cannot be written"
          description: "Free space under /var/lib/gpuhotplug before the daemon is restarted."
