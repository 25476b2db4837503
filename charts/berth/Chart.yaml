apiVersion: v2
name: berth
description: A node's own volumes, disks and devices for Kubernetes pods
type: application
version: 0.1.0
appVersion: 0.1.0
