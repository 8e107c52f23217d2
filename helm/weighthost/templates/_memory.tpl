{{/* A size that the schema allows, in bytes. */}}
{{- define "weighthost.bytes" -}}
{{- if kindIs "string" . }}
  {{- $units := dict "" 1 "k" 1e3 "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
  {{- mulf (regexFind "^[0-9.]+([eE][0-9]+)?" . | default 0) (regexFind "[kKMGT]i?" . | get $units) | int64 }}
{{- else }}
  {{- int64 . }}
{{- end }}
{{- end }}

{{/* Takes (list ROOT SIZE DEFAULT_ON_THE_CPU DEFAULT_WITH_A_GPU). Unlike `default`, keeps a 0. */}}
{{- define "weighthost.bytesByMode" -}}
{{- $default := eq (first .).Values.gpu.mode "none" | ternary (index . 2) (index . 3) }}
{{- include "weighthost.bytes" (eq (index . 1 | toString) "" | ternary $default (index . 1)) }}
{{- end }}

{{/* Not 0 with a GPU, where a small model may still be wanted on the CPU. */}}
{{- define "weighthost.cpuBudget" -}}
{{ include "weighthost.bytesByMode" (list . .Values.budget.cpu "4Gi" "1Gi") }}
{{- end }}

{{/*
Weights in host memory count against the container that filled them, and cannot be reclaimed. So
the limit covers the budgets, and a load that is too large is refused rather than killed.
*/}}
{{- define "weighthost.daemonResources" -}}
{{- $weights := add (include "weighthost.cpuBudget" .) (include "weighthost.bytes" .Values.budget.parked) }}
{{- $needed := add $weights (include "weighthost.bytesByMode" (list . .Values.daemon.memoryOverhead "1Gi" "2Gi")) }}
{{- $resources := merge (.Values.daemon.resources | default dict | deepCopy) (dict "requests" dict "limits" dict) }}
{{- $request := $resources.requests.memory | default $needed | include "weighthost.bytes" | int64 }}
{{- $limit := $resources.limits.memory | default (max $needed $request) | include "weighthost.bytes" | int64 }}
{{- if lt $limit $needed }}
  {{- fail (printf "daemon.resources.limits.memory is %s, but budget.cpu, budget.parked and daemon.memoryOverhead add up to %s; raise it, or lower them" (include "weighthost.quantity" $limit) (include "weighthost.quantity" $needed)) }}
{{- end }}
{{- $_ := set $resources.requests "memory" (include "weighthost.quantity" $request) }}
{{- $_ := set $resources.limits "memory" (include "weighthost.quantity" $limit) }}
{{- toYaml $resources }}
{{- end }}

{{/*
Takes (list ROOT CONTAINER). An application fills segments too, under `run` and when it publishes.
Its request stays, since the daemon's has those bytes.
*/}}
{{- define "weighthost.allowForWeights" -}}
{{- $resources := (last .).resources | default dict }}
{{- with ($resources.limits).memory }}
  {{- $_ := merge $resources (dict "requests" (dict "memory" .)) }}
  {{- $limit := add (include "weighthost.bytes" .) (include "weighthost.cpuBudget" (first $)) }}
  {{- $_ := set $resources.limits "memory" (include "weighthost.quantity" $limit) }}
{{- end }}
{{- end }}

{{- define "weighthost.quantity" }}{{ div (add . 1048575) 1048576 }}Mi{{ end }}
