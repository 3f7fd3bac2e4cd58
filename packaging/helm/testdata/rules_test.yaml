# Cases for `promtool test rules`. In each, the instance "bad" has the cause, and "good" has something close to it.
rule_files: [../gpuhotplug/files/rules.yaml]
evaluation_interval: 1m
tests:
  - name: GPUHotplugDown
    interval: 1m
    input_series:
      - {series: 'up{job="gpuhotplug", instance="bad"}', values: 0x10}
      - {series: 'up{job="gpuhotplug", instance="good"}', values: 0 0 1 0x7}
      - {series: 'up{job="other", instance="good"}', values: 0x10}
    promql_expr_test:
      - expr: &GPUHotplugDown count by (instance) (ALERTS{alertname="GPUHotplugDown", alertstate="firing"})
        eval_time: 4m
      - expr: *GPUHotplugDown
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: GPUHotplugComponentDown
    interval: 1m
    input_series:
      - {series: 'gpuhotplug_component_up{component="driver", instance="bad"}', values: 0x10}
      - {series: 'gpuhotplug_component_up{component="driver", instance="good"}', values: 1x10}
    promql_expr_test:
      - expr: &GPUHotplugComponentDown count by (instance) (ALERTS{alertname="GPUHotplugComponentDown", alertstate="firing"})
        eval_time: 9m
      - expr: *GPUHotplugComponentDown
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: GPUHotplugGPUUnavailable
    interval: 1m
    input_series:
      - {series: 'gpuhotplug_gpus{state="unavailable", instance="bad"}', values: 1x15}
      - {series: 'gpuhotplug_gpus{state="unavailable", instance="good"}', values: 0x15}
      - {series: 'gpuhotplug_gpus{state="free", instance="good"}', values: 4x15}
    promql_expr_test:
      - expr: &GPUHotplugGPUUnavailable count by (instance) (ALERTS{alertname="GPUHotplugGPUUnavailable", alertstate="firing"})
        eval_time: 14m
      - expr: *GPUHotplugGPUUnavailable
        eval_time: 15m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: GPUHotplugAttachmentStuck
    interval: 1m
    input_series:
      - {series: 'gpuhotplug_attachments{state="revoking", instance="bad"}', values: 1x15}
      - {series: 'gpuhotplug_attachments{state="attached", instance="good"}', values: 1x15}
    promql_expr_test:
      - expr: &GPUHotplugAttachmentStuck count by (instance) (ALERTS{alertname="GPUHotplugAttachmentStuck", alertstate="firing"})
        eval_time: 14m
      - expr: *GPUHotplugAttachmentStuck
        eval_time: 15m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: GPUHotplugGPUTaken
    interval: 1m
    input_series:
      - {series: 'gpuhotplug_notices_total{reason="GPUTaken", instance="bad"}', values: 0x19 1}
      - {series: 'gpuhotplug_notices_total{reason="GPUTaken", instance="good"}', values: 1x20}
    promql_expr_test:
      - expr: &GPUHotplugGPUTaken count by (instance) (ALERTS{alertname="GPUHotplugGPUTaken", alertstate="firing"})
        eval_time: 19m
      - expr: *GPUHotplugGPUTaken
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: GPUHotplugRequestsFail
    interval: 1m
    input_series:
      - {series: 'gpuhotplug_operations_total{outcome="internal", instance="bad"}', values: 0x18 2 4}
      - {series: 'gpuhotplug_operations_total{outcome="insufficient", instance="good"}', values: 0+5x20}
    promql_expr_test:
      - expr: &GPUHotplugRequestsFail count by (instance) (ALERTS{alertname="GPUHotplugRequestsFail", alertstate="firing"})
        eval_time: 19m
      - expr: *GPUHotplugRequestsFail
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: GPUHotplugRequestsWait
    interval: 1m
    input_series:
      - {series: 'gpuhotplug_waiting_requests{instance="bad"}', values: 1x30}
      - {series: 'gpuhotplug_waiting_requests{instance="good"}', values: 3x14 0 3x14}
    promql_expr_test:
      - expr: &GPUHotplugRequestsWait count by (instance) (ALERTS{alertname="GPUHotplugRequestsWait", alertstate="firing"})
        eval_time: 29m
      - expr: *GPUHotplugRequestsWait
        eval_time: 30m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: GPUHotplugChargebackUnwritten
    interval: 1m
    input_series:
      - {series: 'gpuhotplug_chargeback_unwritten_records{instance="bad"}', values: 1x5}
      - {series: 'gpuhotplug_chargeback_unwritten_records{instance="good"}', values: 1 0x4}
    promql_expr_test:
      - expr: &GPUHotplugChargebackUnwritten count by (instance) (ALERTS{alertname="GPUHotplugChargebackUnwritten", alertstate="firing"})
        eval_time: 4m
      - expr: *GPUHotplugChargebackUnwritten
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: the recording rules give dcgm-exporter's figures to the pod and its team
    interval: 1m
    input_series:
      - {series: 'gpuhotplug_attachment_info{uuid="GPU-a", target_pod="notebook", label_team="vision"}', values: 1x1}
      - {series: 'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-a", pod="slave"}', values: 35x1}
      - {series: 'DCGM_FI_DEV_GPU_UTIL{UUID="GPU-b", pod="training"}', values: 99x1}
      - {series: 'DCGM_FI_DEV_FB_USED{UUID="GPU-a", pod="slave"}', values: 1024x1}
    promql_expr_test:
      - expr: '{__name__=~"attachment:.+"}'
        eval_time: 1m
        exp_samples:
          - {labels: 'attachment:gpu_utilization:percent{uuid="GPU-a", target_pod="notebook", label_team="vision"}', value: 35}
          - {labels: 'attachment:gpu_memory_used:mebibytes{uuid="GPU-a", target_pod="notebook", label_team="vision"}', value: 1024}
