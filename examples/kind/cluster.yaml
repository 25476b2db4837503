apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
name: berth
nodes:
  - role: control-plane
  - role: worker
  - role: worker
