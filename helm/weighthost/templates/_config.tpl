{{/* The daemon's file. By toJson, since toToml writes the values' whole numbers as floats. */}}
{{- define "weighthost.config" -}}
socket = {{ include "weighthost.socket" . | toJson }}
state = "/var/lib/weighthost"
device = {{ eq .Values.gpu.mode "none" | ternary "cpu" "auto" | toJson }}
log_format = {{ toJson .Values.daemon.logFormat }}
{{- if include "weighthost.hasPort" . }}
metrics = "0.0.0.0:{{ int .Values.metrics.port }}"
{{- end }}

[access]
attach_groups = [{{ include "weighthost.attachGroup" . }}]
load_groups = [{{ include "weighthost.loadGroup" . }}]
{{- with .Values.daemon.limits }}

[limits]
{{- range $key, $value := . }}
{{ snakecase $key }} = {{ int64 $value }}
{{- end }}
{{- end }}

[budget]
{{- $gpu := .Values.budget.gpu }}
{{- if toString $gpu | hasSuffix "%" }}
default = {{ toJson $gpu }}
{{- else if toString $gpu }}
default = {{ include "weighthost.bytes" $gpu }}
{{- end }}
cpu = {{ include "weighthost.cpuBudget" . }}
parked = {{ include "weighthost.bytes" .Values.budget.parked }}
{{- range $name, $model := .Values.models }}

[models.{{ toJson $name }}]
{{- range $key, $value := $model }}
  {{- if and (has $key (list "source" "weights")) (not (regexMatch "^(/|[a-z0-9]+://)" (toString $value))) }}
    {{- if not $.Values.modelVolume }}
      {{- fail (printf "models.%s.%s is a relative path, but there is no modelVolume; set one, or write hf://org/name for a model on the hub" $name $key) }}
    {{- end }}
    {{- $value = printf "/models/%s" $value }}
  {{- end }}
{{ snakecase $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "weighthost.hasPort" -}}
{{ if or .Values.metrics.enabled .Values.metrics.podMonitor.enabled }}true{{ end }}
{{- end }}
