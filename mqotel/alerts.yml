# Prometheus alert rules for mq. The thresholds suit jobs that should start within minutes.
# Each runbook is a heading of docs/operating.md, or of docs/sql.md for the outbox.
groups:
  # From `mq exporter`, or mqotel.ObserveGroups.
  - name: mq-groups
    rules:
      - alert: MQBacklogIsOld
        expr: mq_group_oldest_age_seconds > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A message has waited {{ $value | humanizeDuration }} in {{ $labels.messaging_destination_name }}/{{ $labels.messaging_consumer_group_name }}."
          runbook: The queue grows

      # This one also holds where the broker does not tell the age.
      - alert: MQBacklogGrows
        expr: mq_group_ready > 1000 and delta(mq_group_ready[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.messaging_destination_name }}/{{ $labels.messaging_consumer_group_name }} has {{ $value }} ready messages, and rising."
          runbook: The queue grows

      - alert: MQGroupHasNoMembers
        expr: mq_group_ready > 0 and mq_group_members == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nobody consumes the {{ $value }} messages of {{ $labels.messaging_destination_name }}/{{ $labels.messaging_consumer_group_name }}."
          runbook: A group was renamed

      - alert: MQDeadLettersWait
        expr: mq_group_dead_letters > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.messaging_destination_name }}/{{ $labels.messaging_consumer_group_name }} has {{ $value }} dead letters."
          runbook: Dead letters pile up

      - alert: MQCannotCount
        expr: mq_stats_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot count messages, so the other alerts are blind. Its log says why."

  # From mqotel.Instrument.
  - name: mq-clients
    rules:
      # The second half is for a process that had a dead letter before its first scrape.
      - alert: MQNewDeadLetters
        expr: increase(mq_dead_letters_total[5m]) > 0 or (mq_dead_letters_total > 0 unless mq_dead_letters_total offset 5m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has dead-lettered messages of {{ $labels.messaging_destination_name }}/{{ $labels.messaging_consumer_group_name }}."
          runbook: Dead letters pile up

      - alert: MQSubscriptionIsCutOff
        expr: sum without (mq_state) (mq_subscriptions{mq_state=~"reconnecting|degraded"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach some or all of {{ $labels.messaging_destination_name }}/{{ $labels.messaging_consumer_group_name }}."
          runbook: A consumer is silent

  # From mqotel.ObserveOutbox.
  - name: mq-outbox
    rules:
      - alert: MQOutboxIsOld
        expr: mq_outbox_oldest_age_seconds > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A message has waited {{ $value | humanizeDuration }} in the outbox {{ $labels.mq_outbox_name }}."
          runbook: The relay
