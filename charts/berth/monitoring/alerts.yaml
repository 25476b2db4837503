# Prometheus alert rules for berth. docs/guides/health.md says what to do about each.
groups:
  - name: berth
    rules:
      - alert: BerthDiskFailing
        expr: berth_at_risk{cause="DiskFailing"}
        labels: {severity: critical}
        annotations:
          summary: A disk is failing, and takes nothing new.
          description: >-
            Disk {{ $labels.device }} ({{ $labels.disk }}) on {{ or $labels.node $labels.instance }} is failing.
            {{- with $labels.persistentvolumeclaim }} It holds claim {{ $labels.namespace }}/{{ . }}.{{ end }}
            {{- with $labels.pod }} Pod {{ $labels.namespace }}/{{ . }} uses it.{{ end }}
      - alert: BerthDiskMissing
        expr: berth_at_risk{cause="DiskMissing"}
        # A disk may appear late in a boot.
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A disk that holds data is not attached.
          description: >-
            Disk {{ $labels.disk }} on {{ or $labels.node $labels.instance }} is not attached.
            {{- with $labels.persistentvolumeclaim }} It holds claim {{ $labels.namespace }}/{{ . }}.{{ end }}
            {{- with $labels.pod }} Pod {{ $labels.namespace }}/{{ . }} uses it.{{ end }}
      - alert: BerthFilesystemFilling
        expr: berth_at_risk{cause="FilesystemFilling"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The filesystem under a file pool is nearly full.
          description: >-
            The filesystem under pool {{ $labels.pool }} on {{ or $labels.node $labels.instance }} is at least 90% full.
            {{- with $labels.persistentvolumeclaim }} It holds claim {{ $labels.namespace }}/{{ . }}.{{ end }}
            {{- with $labels.pod }} Pod {{ $labels.namespace }}/{{ . }} uses it.{{ end }}
      - alert: BerthThinPoolFilling
        expr: berth_at_risk{cause="ThinPoolFilling"}
        labels: {severity: critical}
        annotations:
          summary: A thin pool has reached its fill limit. Writes stop once it is full.
          description: >-
            A thin pool of pool {{ $labels.pool }} on {{ or $labels.node $labels.instance }} has reached its fill limit.
            {{- with $labels.persistentvolumeclaim }} It holds claim {{ $labels.namespace }}/{{ . }}.{{ end }}
            {{- with $labels.pod }} Pod {{ $labels.namespace }}/{{ . }} uses it.{{ end }}
      - alert: BerthMoveMismatch
        expr: berth_at_risk{cause="MoveMismatch"}
        labels: {severity: critical}
        annotations:
          summary: A volume that has moved may lack some writes. Its old copy is kept.
          description: >-
            An old copy in pool {{ $labels.pool }} on {{ or $labels.node $labels.instance }} could not be shown to equal what was copied.
            berth check names the claim.
      - alert: BerthBackupFailing
        expr: berth_backup_failing == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A claim's backups are failing.
          description: >-
            The last backup of claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} under policy {{ $labels.policy }} has failed,
            or an expired one cannot be removed.
      - alert: BerthBackupLate
        expr: time() - berth_backup_due_timestamp_seconds > 6 * 3600
        labels: {severity: critical}
        annotations:
          summary: A claim's backup is overdue.
          description: >-
            A backup of claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} under policy {{ $labels.policy }} was due
            {{ $value | humanizeDuration }} ago.
      - alert: BerthVolumeMissing
        expr: berth_volume_state{state="Missing"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A volume's file or disk is not there.
          description: >-
            Volume {{ $labels.volume }} of claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }}
            on {{ or $labels.node $labels.instance }} cannot be reached.
      - alert: BerthDiskWornOut
        expr: berth_disk_worn_percent >= 90
        labels: {severity: warning}
        annotations:
          summary: A drive is near the end of its rated endurance.
          description: >-
            Disk {{ $labels.device }} ({{ $labels.disk }}) on {{ or $labels.node $labels.instance }}
            has used {{ $value }}% of its rated endurance.
      - alert: BerthStandbyLate
        expr: berth_standby_age_seconds > 2 * berth_standby_interval_seconds + 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A standby has missed its refreshes, so more would be lost with its volume's node.
          description: >-
            The standby of claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} on {{ or $labels.node $labels.instance }}
            is {{ humanizeDuration $value }} behind. berth volumes says why.
      - alert: BerthStandbyFailing
        expr: berth_standby_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A standby cannot be made or refreshed.
          description: >-
            {{ or $labels.node $labels.instance }} reports that the standby of claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }}
            is failing. berth volumes says why.
