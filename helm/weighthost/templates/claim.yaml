{{- if eq .Values.gpu.mode "claim" }}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  {{- include "weighthost.metadata" (list . (include "weighthost.claimTemplate" .)) | nindent 2 }}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: {{ .Values.gpu.deviceClassName | quote }}
{{- end }}
