{{- $monitor := .Values.metrics.podMonitor }}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "weighthost.metadata" (list . .Release.Name $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "weighthost.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: weighthost
      path: /metrics
      {{- with $monitor.interval }}
      interval: {{ quote . }}
      {{- end }}
{{- end }}
