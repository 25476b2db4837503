# Backs up every claim each night. The directory must exist, and should be on another
# disk or machine. Keep a copy of this file elsewhere: nothing can be restored without the password.
#
#   berth apply -f examples/backup.yaml
#   berth backup now data-db-0
apiVersion: v1
kind: Secret
metadata:
  name: berth-backup
  namespace: berth-system
stringData:
  password: change-me
---
apiVersion: berth.io/v1alpha1
kind: BackupPolicy
metadata:
  name: nightly
spec:
  repository: /mnt/backups
  secretRef: {namespace: berth-system, name: berth-backup}
  schedule: "0 2 * * *"
  keep: {daily: 7, weekly: 4}
