{{- if eq .Values.mode "sidecar" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "weighthost.metadata" (list . .Release.Name) | nindent 2 }}
spec:
  {{- /* null leaves the number to an autoscaler. */}}
  {{- if hasKey .Values.application "replicas" }}
  replicas: {{ int .Values.application.replicas }}
  {{- end }}
  {{- if .Values.application.strategy }}
  strategy:
    {{- toYaml .Values.application.strategy | nindent 4 }}
  {{- else if ne .Values.gpu.mode "none" }}
  strategy:
    type: RollingUpdate
    # An old pod goes first, since there may be no spare GPU. Kubernetes makes 25% at least one pod.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 25%}
  {{- end }}
  selector:
    matchLabels:
      {{- include "weighthost.selector" . | nindent 6 }}
  template:
    {{- include "weighthost.pod" . | nindent 4 }}
{{- end }}
