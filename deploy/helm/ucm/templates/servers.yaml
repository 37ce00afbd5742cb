{{- include "ucm.check" . }}
{{- $values := .Values }}
{{- range $role := ternary (list "prefill" "decode") (list "server") (eq true $values.disaggregation.enabled) }}
{{- $own := get $values.disaggregation $role | default dict }}
{{- $kind := dict "Values" $values "Release" $.Release "role" $role "isFollower" false }}
{{- range list "replicas" "gpus" "nodes" }}
  {{- $_ := set $kind . (dig . (get $values .) $own) }}
{{- end }}
{{- $_ := set $kind "args" (concat ($values.args | default list) ($own.args | default list)) }}
{{- $name := eq $role "server" | ternary $.Release.Name (printf "%s-%s" $.Release.Name $role) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ toJson $name }}
  labels:
    {{- include "ucm.labels" $ | nindent 4 }}
spec:
  selector:
    {{- include "ucm.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  ports:
    - {name: http, port: {{ int $values.port }}, targetPort: http}
---
{{- if eq (int $kind.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ toJson $name }}
  labels:
    {{- include "ucm.labels" $ | nindent 4 }}
spec:
  replicas: {{ int $kind.replicas }}
  # A new pod needs the GPUs of an old one.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}}
  progressDeadlineSeconds: {{ add (mul $values.startupMinutes 60) $values.shutdownSeconds }}
  selector:
    matchLabels:
      {{- include "ucm.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    {{- include "ucm.pod" $kind | nindent 4 }}
{{- else }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # It makes a Service of its own name, through which a replica's pods find each other.
  name: {{ $name }}-nodes
  labels:
    {{- include "ucm.labels" $ | nindent 4 }}
spec:
  replicas: {{ int $kind.replicas }}
  leaderWorkerTemplate:
    size: {{ int $kind.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "ucm.pod" $kind | nindent 6 }}
    workerTemplate:
      {{- include "ucm.pod" (set $kind "isFollower" true) | nindent 6 }}
{{- end }}
{{- end }}
