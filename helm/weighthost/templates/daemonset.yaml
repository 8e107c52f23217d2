{{- if eq .Values.mode "daemonSet" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "weighthost.metadata" (list . .Release.Name) | nindent 2 }}
spec:
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A new daemon cannot take the socket until the old one has gone.
      maxSurge: 0
      maxUnavailable: {{ toJson .Values.daemonSet.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "weighthost.selector" . | nindent 6 }}
  template:
    {{- include "weighthost.pod" . | nindent 4 }}
{{- end }}
