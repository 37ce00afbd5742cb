{{/*
Each of these takes `Values`, `Release` and one kind of pod: its `role` (server, prefill or decode),
`gpus`, `nodes` and `args`, and `isFollower` on any node of a replica but the first.
LeaderWorkerSet gives a replica's pods the LWS_ variables.
*/}}

{{- define "ucm.sglang" -}}
- python3
- -m
- sglang.launch_server
- --model-path
- {{ include "ucm.text" .Values.model }}
- --tp-size={{ mul .gpus .nodes }}
- --enable-metrics
{{- if gt (int .nodes) 1 }}
- --dist-init-addr=$(LWS_LEADER_ADDRESS):29500
{{- end }}
{{- if ne .role "server" }}
- --disaggregation-mode={{ .role }}
{{- end }}
{{- if eq .role "prefill" }}
- --disaggregation-bootstrap-port=8998
{{- end }}
{{- end }}

{{- define "ucm.vllm" -}}
- vllm
- serve
- {{ include "ucm.text" .Values.model }}
- --tensor-parallel-size={{ mul .gpus .nodes }}
# By default, vLLM aborts its requests when it is told to stop.
- --shutdown-timeout={{ sub .Values.shutdownSeconds 15 }}
{{- if gt (int .nodes) 1 }}
- --distributed-executor-backend=mp
- --master-addr=$(LWS_LEADER_ADDRESS)
- --master-port=29500
{{- end }}
{{- if .isFollower }}
- --headless
{{- end }}
{{- if ne .role "server" }}
- --kv-transfer-config
- '{"kv_connector": "NixlConnector", "kv_role": "kv_{{ eq .role "prefill" | ternary "producer" "consumer" }}"}'
{{- end }}
{{- end }}

{{- define "ucm.environment" -}}
{{- $values := .Values }}
{{- $env := dict "HOME" "/scratch" "USER" "ucm" "UCM_ON_ERROR" $values.onError }}
{{- /* An SGLang decode server has no prefix cache for ucm to extend, unless it is asked to. */}}
{{- $lacksCache := and (eq $values.engine "sglang") (eq .role "decode") (not (has "--disaggregation-decode-enable-radix-cache" .args)) }}
{{- $_ := set $env "ENABLE_UCM_PATCH" (ternary "0" "1" $lacksCache) }}
{{- $_ := merge $env (dict "UCM_HOST_PATH" "/cache/ram" "UCM_HOST_SIZE" $values.ram.size) }}
{{- $_ := set $env "UCM_DISK_SIZE" (empty .ssds | ternary "0" $values.ssd.size) }}
{{- with .ssds }}{{ $_ := set $env "UCM_DISK_PATH" (print "/cache/" (join ":/cache/" .)) }}{{ end }}
{{- with $values.remote.url }}{{ $_ := set $env "UCM_REMOTE_URL" . }}{{ end }}
{{- with $values.remote.size }}{{ $_ := set $env "UCM_REMOTE_SIZE" . }}{{ end }}
{{- if $values.remote.secretName }}{{ $_ := set $env "UCM_SECRET_FILE" "/etc/ucm/secret" }}{{ end }}
{{- $addresses := list (printf "%s_HOST_IP" (upper $values.engine)) }}
{{- if and (eq $values.engine "vllm") (ne .role "server") }}
  {{- $addresses = append $addresses "VLLM_NIXL_SIDE_CHANNEL_HOST" }}
  {{- $_ := set $env "VLLM_NIXL_SIDE_CHANNEL_PORT" "5600" }}
{{- end }}
{{- range $name, $value := $values.env }}{{ $_ := set $env $name $value }}{{ end -}}
env:
  {{- range $name, $value := $env }}
  - {name: {{ toJson $name }}, value: {{ include "ucm.text" $value }}}
  {{- end }}
  {{- range $addresses }}{{ if not (hasKey $env .) }}
  - {name: {{ . }}, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- end }}{{ end }}
{{- with $values.envFromSecrets }}
envFrom:
  {{- range . }}
  - secretRef: {name: {{ toJson . }}}
  {{- end }}
{{- end }}
volumeMounts:
  {{- range prepend .ssds "ram" }}
  - {name: {{ . }}, mountPath: /cache/{{ . }}}
  {{- end }}
  - {name: shm, mountPath: /dev/shm}
  - {name: scratch, mountPath: /scratch}
  {{- if or $values.models.claimName $values.models.hostPath }}
  - {name: models, mountPath: /models, readOnly: true}
  {{- end }}
  {{- if $values.remote.secretName }}
  - {name: secret, mountPath: /etc/ucm, readOnly: true}
  {{- end }}
  {{- range $values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "ucm.pod" -}}
{{- $values := .Values }}
{{- $isSglang := eq $values.engine "sglang" }}
{{- $listens := or $isSglang (not .isFollower) }}
{{- $ssds := list }}
{{- range $number, $_ := $values.ssd.paths }}{{ $ssds = append $ssds (printf "ssd-%d" $number) }}{{ end }}
{{- $_ := set . "ssds" $ssds }}
{{- $annotations := dict }}
{{- if $listens }}
  {{- $annotations = dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString (int $values.port)) }}
{{- end }}
{{- if and $isSglang (eq .role "prefill") }}{{ $_ := set $annotations "sglang.ai/bootstrap-port" "8998" }}{{ end -}}
metadata:
  labels:
    {{- include "ucm.labels" . | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}{{ if .isFollower }}-follower{{ end }}
  annotations: {{ toJson (mergeOverwrite $annotations ($values.podAnnotations | default dict)) }}
spec:
  {{- include "ucm.node" . | nindent 2 }}
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ toJson . }}
  {{- end }}
  terminationGracePeriodSeconds: {{ int $values.shutdownSeconds }}
  {{- if gt (int .nodes) 1 }}
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              {{- include "ucm.labels" . | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [{{ .role }}, {{ .role }}-follower]}
  {{- end }}
  initContainers:
    {{- include "ucm.ownFolders" (dict "Values" $values "names" (prepend $ssds "ram")) | nindent 4 }}
    # An image without ucm would ignore the switch, and serve uncached without a word.
    - name: check-the-settings
      image: {{ toJson $values.image }}
      command: [ucm, config]
      {{- include "ucm.environment" . | nindent 6 }}
  containers:
    - name: {{ $values.engine }}
      image: {{ toJson $values.image }}
      command:
        {{- include (print "ucm." $values.engine) . | nindent 8 }}
        - --host=0.0.0.0
        - --port={{ int $values.port }}
        {{- if gt (int .nodes) 1 }}
        - --nnodes={{ int .nodes }}
        - --node-rank=$(LWS_WORKER_INDEX)
        {{- end }}
        {{- range .args }}
        - {{ include "ucm.text" . }}
        {{- end }}
      {{- include "ucm.environment" . | nindent 6 }}
      {{- $ownMebibytes := mul .gpus (include "ucm.mebibytes" $values.memoryPerGpu) }}
      resources:
        requests: {cpu: "{{ mul .gpus $values.cpusPerGpu }}", memory: {{ $ownMebibytes }}Mi}
        # Whoever makes or enlarges the RAM tier is charged for it, and that may be this pod.
        {{- $limits := dict "nvidia.com/gpu" (int .gpus) "memory" (printf "%dMi" (add $ownMebibytes (include "ucm.mebibytes" $values.ram.size))) }}
        limits: {{ toJson (mergeOverwrite $limits ($values.extraResources | default dict)) }}
      # Requests still arrive for a moment after the pod was told to stop.
      lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
      {{- if $listens }}
      ports:
        - {name: http, containerPort: {{ int $values.port }}}
      # SGLang's /health computes a token, and waits up to 20 s for it.
      startupProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 10
        timeoutSeconds: 25
        failureThreshold: {{ mul $values.startupMinutes 6 }}
      livenessProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 30
        timeoutSeconds: 25
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: {{ and $isSglang (not .isFollower) | ternary "/ready" "/health" }}, port: http}
        periodSeconds: 10
        timeoutSeconds: 10
      {{- end }}
  volumes:
    {{- include "ucm.ramVolume" . | nindent 4 }}
    {{- range $number, $path := $values.ssd.paths }}
    # If Kubernetes made this folder, a node without the drive would get the tier on its root disk.
    - {name: ssd-{{ $number }}, hostPath: {path: {{ toJson $path }}, type: Directory}}
    {{- end }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ mul .gpus 16 }}Gi}} # for NCCL and the engine
    - {name: scratch, emptyDir: {}}
    {{- if $values.models.claimName }}
    - {name: models, persistentVolumeClaim: {claimName: {{ toJson $values.models.claimName }}, readOnly: true}}
    {{- else if $values.models.hostPath }}
    - {name: models, hostPath: {path: {{ toJson $values.models.hostPath }}, type: Directory}}
    {{- end }}
    {{- with $values.remote.secretName }}
    - {name: secret, secret: {secretName: {{ toJson . }}, items: [{key: secret, path: secret}]}}
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
