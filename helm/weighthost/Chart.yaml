apiVersion: v2
name: weighthost
description: One copy of a model's weights for all the containers of a pod, or all the pods of a node
type: application
version: 0.2.0
appVersion: "0.2.0"
# An older cluster takes the sidecar for an init container, and waits for it to end.
kubeVersion: ">=1.29.0-0"
