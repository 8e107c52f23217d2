{{- define "weighthost.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list ROOT NAME), and then any more labels. */}}
{{- define "weighthost.metadata" -}}
{{- $root := first . -}}
name: {{ index . 1 | quote }}
namespace: {{ $root.Release.Namespace | quote }}
{{- $labels := include "weighthost.selector" $root | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- $_ := set $labels "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") }}
{{- range slice . 2 }}{{ $labels = merge $labels (. | default dict) }}{{ end }}
labels:
  {{- toYaml $labels | nindent 2 }}
{{- end }}

{{- define "weighthost.configMap" }}{{ .Release.Name }}-weighthost{{ end }}

{{/* A claim template cannot be changed, so another device class makes another template. */}}
{{- define "weighthost.claimTemplate" -}}
{{ .Release.Name }}-{{ sha256sum .Values.gpu.deviceClassName | trunc 8 }}
{{- end }}

{{- define "weighthost.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "weighthost.socket" }}/run/weighthost/weighthost.sock{{ end }}

{{/* Numbers, so that no image needs them in its /etc/passwd or /etc/group. */}}
{{- define "weighthost.user" }}10700{{ end }}
{{- define "weighthost.attachGroup" }}10701{{ end }}
{{- define "weighthost.loadGroup" }}10702{{ end }}
