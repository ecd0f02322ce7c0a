# GPU nodes that go away soon after gpuwarden frees them. Until then a free GPU is still billed.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: gpus
spec:
  template:
    spec:
      # Use your own node class, with an image that has NVIDIA's driver and runtime.
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        # With several families, one of them is likely to have spot capacity.
        - {key: karpenter.k8s.aws/instance-family, operator: In, values: [g4dn, g5, g6, g6e]}
        # Karpenter takes spot where it can, and falls back to on-demand.
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot, on-demand]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
      # Keep pods that need no GPU away, because they would stop the node from being removed.
      taints:
        - {key: nvidia.com/gpu, effect: NoSchedule}
  disruption:
    # WhenEmptyOrUnderutilized packs tighter, but evicts every training run that lacks the
    # annotation karpenter.sh/do-not-disrupt.
    consolidationPolicy: WhenEmpty
    consolidateAfter: 1m
    budgets:
      - nodes: 30%
  # Mirror the account's quotas, so that Karpenter stops before EC2 starts to refuse. EC2 counts
  # G instances in vCPUs, with separate quotas for spot and on-demand. Use the smaller one.
  limits:
    cpu: 64
    nvidia.com/gpu: 16
