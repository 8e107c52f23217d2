{{/* The pod's template: podSpec, with the daemon and what its mode needs. */}}
{{- define "weighthost.pod" -}}
{{- $pod := .Values.podSpec | default dict | deepCopy }}
{{- $daemon := include "weighthost.daemon" . | fromYaml }}
{{- include "weighthost.join" (list . $daemon) }}

{{- $volumes := dict "weighthost-tmp" (dict "emptyDir" dict) }}
{{- $_ := set $volumes "weighthost-config" (dict "configMap" (dict "name" (include "weighthost.configMap" .))) }}
{{- $_ := set $volumes "weighthost-cache" (.Values.hub.cacheVolume | default (dict "emptyDir" dict)) }}
{{- $_ := set $volumes "weighthost-state" (.Values.stateVolume | default (dict "emptyDir" dict)) }}
{{- /* A stop finishes writing published weights to disk. */}}
{{- if not (hasKey $pod "terminationGracePeriodSeconds") }}{{ $_ := set $pod "terminationGracePeriodSeconds" 300 }}{{ end }}
{{- with .Values.modelVolume }}{{ $_ := set $volumes "weighthost-models" . }}{{ end }}

{{- include (printf "weighthost.%sPod" .Values.mode) (dict "root" . "pod" $pod "daemon" $daemon "volumes" $volumes) }}

{{- range $name, $source := $volumes }}
  {{- $_ := set $pod "volumes" (append ($pod.volumes | default list) (set (deepCopy $source) "name" $name)) }}
{{- end }}
{{- if eq .Values.gpu.mode "claim" }}
  {{- $claim := dict "name" "weighthost-gpu" "resourceClaimTemplateName" (include "weighthost.claimTemplate" .) }}
  {{- $_ := set $pod "resourceClaims" (append ($pod.resourceClaims | default list) $claim) }}
{{- else if and (eq .Values.gpu.mode "runtimeClass") .Values.gpu.runtimeClassName }}
  {{- $_ := set $pod "runtimeClassName" .Values.gpu.runtimeClassName }}
{{- end -}}

metadata:
  labels:
    {{- merge (include "weighthost.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- /* So that an upgrade that changes only the file replaces the pods too. */}}
    checksum/weighthost-config: {{ include "weighthost.config" . | sha256sum | quote }}
    {{- with .Values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- toYaml $pod | nindent 2 }}
{{- end }}

{{/* Adds the daemon, the application and what joins them to .pod and .volumes. */}}
{{- define "weighthost.sidecarPod" -}}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $_ := set .volumes "weighthost-socket" (dict "emptyDir" dict) }}

{{- $containers := $values.application.containers | default (list (include "weighthost.idle" $root | fromYaml)) | deepCopy }}
{{- range $index, $container := $containers }}
  {{- if not .image }}
    {{- $_ := set . "image" (include "weighthost.image" $root) }}
    {{- $_ := set . "imagePullPolicy" (.imagePullPolicy | default $values.image.pullPolicy) }}
  {{- end }}
  {{- include "weighthost.join" (list $root .) }}
  {{- include "weighthost.allowForWeights" (list $root .) }}
  {{- $confinement := include "weighthost.confinement" $root | fromYaml }}
  {{- $_ := set . "securityContext" (mergeOverwrite $confinement (.securityContext | default dict)) }}

  {{- /* Read-only is enough to connect, and keeps a container from replacing the sockets. */}}
  {{- $socket := dict "name" "weighthost-socket" "mountPath" (include "weighthost.socket" $root | dir) "readOnly" true }}
  {{- $mounts := append (.volumeMounts | default list) $socket }}
  {{- $paths := list }}
  {{- range $mounts }}{{ $paths = append $paths (clean .mountPath) }}{{ end }}
  {{- if not (has "/tmp" $paths) }}
    {{- $tmp := printf "weighthost-tmp-%d" $index }}
    {{- $mounts = append $mounts (dict "name" $tmp "mountPath" "/tmp") }}
    {{- $_ := set $.volumes $tmp (dict "emptyDir" dict) }}
  {{- end }}
  {{- $_ := set $container "volumeMounts" $mounts }}
{{- end }}
{{- $_ := set .pod "containers" $containers }}

{{- /* Last, so that the user's init containers can fill the model volume. */}}
{{- $_ := set .pod "initContainers" (append (.pod.initContainers | default list) (set .daemon "restartPolicy" "Always")) }}
{{- if $values.models }}
  {{- $_ := set .pod "initContainers" (append .pod.initContainers (include "weighthost.waitForModels" $root | fromYaml)) }}
{{- end }}

{{- $security := .pod.securityContext | default dict }}
{{- $groups := append ($security.supplementalGroups | default list) (include "weighthost.attachGroup" $root | atoi) }}
{{- $_ := set .pod "securityContext" (set $security "supplementalGroups" $groups) }}

{{- /* Some drivers open an ipc handle only where its holder's process can be seen. */}}
{{- range $values.models }}
  {{- if and (eq (.handles | default "") "ipc") (not $.pod.hostPID) (not (hasKey $.pod "shareProcessNamespace")) }}
    {{- $_ := set $.pod "shareProcessNamespace" true }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Adds the daemon, and its directory on the node, to .pod and .volumes. */}}
{{- define "weighthost.daemonSetPod" -}}
{{- $values := .root.Values }}
{{- if eq $values.gpu.mode "claim" }}
  {{- fail "a claim would keep its GPU from the node's other pods; with mode daemonSet, set gpu.mode to runtimeClass or none" }}
{{- end }}
{{- if $values.application.containers }}
  {{- fail "mode daemonSet runs no application; leave application.containers out, and mount daemonSet.hostPath in your own pods" }}
{{- end }}
{{- $prepare := $values.daemonSet.prepareHostPath }}
{{- $hostPath := dict "path" $values.daemonSet.hostPath "type" (ternary "DirectoryOrCreate" "Directory" $prepare) }}
{{- $_ := set .volumes "weighthost-socket" (dict "hostPath" $hostPath) }}
{{- if and $prepare (not $values.stateVolume) }}
  {{- $state := dict "path" (print "/var/lib/weighthost" $values.daemonSet.hostPath) "type" "DirectoryOrCreate" }}
  {{- $_ := set .volumes "weighthost-state" (dict "hostPath" $state) }}
{{- end }}
{{- if $prepare }}
  {{- $_ := set .pod "initContainers" (append (.pod.initContainers | default list) (include "weighthost.prepareHostPath" .root | fromYaml)) }}
{{- end }}
{{- $_ := set .pod "containers" (list .daemon) }}
{{- end }}
