{{/* A user's text in a command or a variable, where Kubernetes would expand $(NAME). */}}
{{- define "ucm.text" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* A size as a number of MiB. */}}
{{- define "ucm.mebibytes" -}}
{{ mul (regexFind "[0-9]+" . | atoi) (get (dict "M" 1 "G" 1024 "T" 1048576) (regexFind "[MGT]" .)) }}
{{- end }}

{{- define "ucm.labels" -}}
app.kubernetes.io/name: ucm
app.kubernetes.io/instance: {{ toJson .Release.Name }}
{{- end }}

{{/* What the pods of the servers and those of the DaemonSet have in common. */}}
{{- define "ucm.node" -}}
# A Service named vllm would otherwise set VLLM_PORT, and so stop vLLM.
enableServiceLinks: false
securityContext: {runAsUser: {{ int64 .Values.user }}, runAsGroup: {{ int64 .Values.user }}}
nodeSelector: {{ toJson (.Values.nodeSelector | default dict) }}
tolerations: {{ toJson (.Values.tolerations | default list) }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "ucm.ramVolume" -}}
- {name: ram, hostPath: {path: {{ toJson .Values.ram.path }}, type: DirectoryOrCreate}}
{{- end }}

{{/* Takes the values and the volumes' names. `fsGroup` does not apply to a node's folders. */}}
{{- define "ucm.ownFolders" -}}
- name: own-the-cache-folders
  image: {{ toJson .Values.image }}
  command: [chown, "{{ int64 .Values.user }}:{{ int64 .Values.user }}"{{ range .names }}, /cache/{{ . }}{{ end }}]
  securityContext: {runAsUser: 0}
  volumeMounts:
    {{- range .names }}
    - {name: {{ . }}, mountPath: /cache/{{ . }}}
    {{- end }}
{{- end }}

{{/* What values.schema.json cannot say, or not clearly. */}}
{{- define "ucm.check" -}}
{{- $values := .Values }}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,32}[a-z0-9])?$" .Release.Name) }}
  {{- fail "The release's name must begin with a letter and have at most 34 letters, digits and dashes, because Services and pods are named after it." }}
{{- end }}
{{- $_ := required "Set `image` to your engine's image with ucm installed." $values.image }}
{{- $_ := required "Set `model` to the model's folder, such as /models/Qwen3-32B." $values.model }}
{{- if and $values.remote.url (not $values.remote.secretName) }}
  {{- fail "A remote tier needs the fleet's secret. Run `ucm secret | kubectl create secret generic ucm --from-file=secret=/dev/stdin`, and set `remote.secretName` to ucm." }}
{{- end }}
{{- if regexMatch "^[^/]*//[^?]*@" ($values.remote.url | default "") }}
  {{- fail "`remote.url` has a user or a password, which everyone who may read pods would see. Put it into a Secret as UCM_REMOTE_URL, and name that in `envFromSecrets`." }}
{{- end }}
{{- if and $values.ram.reserve (not $values.nodeSelector) }}
  {{- fail "Without a `nodeSelector`, every node of the cluster would get a RAM tier. Give one, or set `ram.reserve` to false." }}
{{- end }}
{{- if and (not $values.disaggregation.enabled) (or $values.disaggregation.prefill $values.disaggregation.decode) }}
  {{- fail "`disaggregation.prefill` and `disaggregation.decode` need `disaggregation.enabled: true`." }}
{{- end }}
{{- $owners := dict "UCM_HOST_PATH" "ram.path" "UCM_HOST_SIZE" "ram.size" "UCM_DISK_PATH" "ssd.paths" "UCM_DISK_SIZE" "ssd.size" "UCM_ON_ERROR" "onError" "UCM_REMOTE_URL" "remote.url" "UCM_REMOTE_SIZE" "remote.size" "UCM_SECRET" "remote.secretName" "UCM_SECRET_FILE" "remote.secretName" }}
{{- range $name, $_ := $values.env }}
  {{- with get $owners $name }}
    {{- fail (printf "Set `%s` instead of `env.%s`." . $name) }}
  {{- end }}
{{- end }}
{{- end }}
