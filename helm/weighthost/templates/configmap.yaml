apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weighthost.metadata" (list . (include "weighthost.configMap" .)) | nindent 2 }}
data:
  weighthost.toml: |
    {{- include "weighthost.config" . | nindent 4 }}
