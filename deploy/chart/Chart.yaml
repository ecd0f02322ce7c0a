apiVersion: v2
name: gpuwarden
description: Finds GPUs that are held but idle, failing or stranded, says who holds them and what that costs
version: 1.0.0
appVersion: 1.0.0
kubeVersion: ">=1.30.0-0"
