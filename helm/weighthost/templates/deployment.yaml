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
  {{- with .Values.application.strategy }}
  strategy:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "weighthost.selector" . | nindent 6 }}
  template:
    {{- include "weighthost.pod" . | nindent 4 }}
{{- end }}
