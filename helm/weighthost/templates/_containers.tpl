{{- define "weighthost.confinement" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{/* Takes (list ROOT CONTAINER), and gives CONTAINER the socket's path and the pod's GPU. */}}
{{- define "weighthost.join" -}}
{{- $root := first . }}
{{- $container := last . }}
{{- $gpu := $root.Values.gpu }}
{{- $env := list (dict "name" "WEIGHTHOST_SOCKET" "value" (include "weighthost.socket" $root)) }}
{{- if eq $gpu.mode "claim" }}
  {{- $resources := $container.resources | default dict }}
  {{- if get ($resources.limits | default dict) "nvidia.com/gpu" }}
    {{- fail (printf "container %s asks for nvidia.com/gpu, which would be another GPU than the pod's claim; leave it out" $container.name) }}
  {{- end }}
  {{- $_ := set $resources "claims" (append ($resources.claims | default list) (dict "name" "weighthost-gpu")) }}
  {{- $_ := set $container "resources" $resources }}
{{- else if eq $gpu.mode "runtimeClass" }}
  {{- $env = append $env (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" (toString $gpu.visibleDevices)) }}
  {{- $env = append $env (dict "name" "NVIDIA_DRIVER_CAPABILITIES" "value" "compute,utility") }}
{{- end }}
{{- /* The last of a name replaces the others, since a server-side apply refuses duplicates. */}}
{{- range $variable := $container.env }}
  {{- range $env }}{{ if eq .name $variable.name }}{{ $env = without $env . }}{{ end }}{{ end }}
  {{- $env = append $env $variable }}
{{- end }}
{{- $_ := set $container "env" $env }}
{{- end }}

{{- define "weighthost.daemon" -}}
name: weighthostd
image: {{ include "weighthost.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [weighthostd, --config, /etc/weighthost/weighthost.toml]
env:
  - name: HF_HOME
    value: /var/cache/weighthost
  {{- with .Values.hub.tokenSecret.name }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef:
        name: {{ quote . }}
        key: {{ quote $.Values.hub.tokenSecret.key }}
  {{- end }}
  {{- with .Values.daemon.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with (.Values.storage | default dict).credentialsSecret }}
envFrom:
  - secretRef:
      name: {{ quote . }}
{{- end }}
{{- if include "weighthost.hasPort" . }}
ports:
  - name: weighthost
    containerPort: {{ int .Values.metrics.port }}
{{- end }}
# Only readiness depends on the models: a restart would not mend a bad one, and harm the others.
startupProbe:
  exec:
    command: [weightctl, wait, --timeout, "1"]
  timeoutSeconds: 15
  periodSeconds: 2
  failureThreshold: {{ div (add .Values.daemon.startupTimeoutSeconds 3) 2 }}
readinessProbe:
  exec:
    command: [weightctl, wait, --ready, --timeout, "1"]
  timeoutSeconds: 15
  periodSeconds: 20
livenessProbe:
  exec:
    command: [weightctl, wait, --timeout, "5"]
  timeoutSeconds: 15
  periodSeconds: 20
terminationMessagePolicy: FallbackToLogsOnError
resources:
  {{- include "weighthost.daemonResources" . | nindent 2 }}
# A user of its own: whoever shares the daemon's has every right.
securityContext:
  runAsNonRoot: true
  runAsUser: {{ include "weighthost.user" . }}
  runAsGroup: {{ include "weighthost.user" . }}
  {{- include "weighthost.confinement" . | nindent 2 }}
volumeMounts:
  - name: weighthost-socket
    mountPath: {{ include "weighthost.socket" . | dir }}
  - name: weighthost-config
    mountPath: /etc/weighthost
    readOnly: true
  - name: weighthost-cache
    mountPath: /var/cache/weighthost
  - name: weighthost-state
    mountPath: /var/lib/weighthost
  - name: weighthost-tmp
    mountPath: /tmp
  {{- if .Values.modelVolume }}
  - name: weighthost-models
    mountPath: /models
    readOnly: true
  {{- end }}
{{- end }}

{{/* Holds a sidecar's application back. The daemon's readiness probe says why it is waiting. */}}
{{- define "weighthost.waitForModels" -}}
name: wait-for-models
image: {{ include "weighthost.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [weightctl, wait, --ready, --timeout, inf]
env:
  - name: WEIGHTHOST_SOCKET
    value: {{ include "weighthost.socket" . }}
resources:
  requests: {cpu: 10m, memory: 128Mi}
  limits: {memory: 128Mi}
securityContext:
  {{- include "weighthost.confinement" . | nindent 2 }}
volumeMounts:
  - name: weighthost-socket
    mountPath: {{ include "weighthost.socket" . | dir }}
    readOnly: true
{{- end }}

{{/*
fsGroup does not apply to a hostPath. Root owns this one, and an owner needs no capability to give
a directory to its own group, as it would to give it to another user.
*/}}
{{- define "weighthost.prepareHostPath" -}}
{{- $directory := include "weighthost.socket" . | dir -}}
{{- $paths := .Values.stateVolume | empty | ternary (print $directory " /var/lib/weighthost") $directory -}}
name: prepare-host-path
image: {{ include "weighthost.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command:
  - /bin/sh
  - -c
  - chgrp {{ include "weighthost.user" . }} {{ $paths }} && chmod 775 {{ $paths }}
terminationMessagePolicy: FallbackToLogsOnError
resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 64Mi}
securityContext:
  runAsNonRoot: false
  runAsUser: 0
  runAsGroup: {{ include "weighthost.user" . }}
  {{- include "weighthost.confinement" . | nindent 2 }}
volumeMounts:
  - name: weighthost-socket
    mountPath: {{ $directory }}
  - name: weighthost-state
    mountPath: /var/lib/weighthost
{{- end }}

{{/* The shell is process 1, which ignores a signal that it has no trap for. */}}
{{- define "weighthost.idle" -}}
name: app
command: [/bin/sh, -c, "trap 'exit 0' TERM; sleep infinity & wait"]
{{- end }}
