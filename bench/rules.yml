# The usual recording rules for idle GPUs, held memory and their cost.
groups:
  - name: gpus
    interval: 30s
    rules:
      - record: gpu:activity:mean15m
        expr: avg_over_time(DCGM_FI_PROF_GR_ENGINE_ACTIVE{pod!=""}[15m])
      - record: gpu:idle
        expr: (gpu:activity:mean15m < 0.05) * 0 + 1
      - record: gpu:idle:ratio
        expr: count(gpu:idle) / count(gpu:activity:mean15m)
      - record: namespace:gpu_idle_cost_usd_per_hour
        expr: sum by (namespace) (gpu:idle * on (instance) group_left gpu_price_usd_per_hour)
      - record: namespace:gpu_cost_usd_per_hour
        expr: >
          sum by (namespace)
          ((gpu:activity:mean15m * 0 + 1) * on (instance) group_left gpu_price_usd_per_hour)
      - alert: GpuIdle
        expr: gpu:idle
        for: 15m
      - alert: GpuMemoryHeld
        expr: DCGM_FI_DEV_FB_USED{pod!=""} >= 512 and on (UUID, pod) gpu:activity:mean15m < 0.02
        for: 20m
