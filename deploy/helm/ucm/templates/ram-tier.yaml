{{- if .Values.ram.reserve }}
# The RAM tier belongs to the node and outlives the servers. This pod's request keeps the scheduler
# from giving that memory away, however many servers the node has.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-ram-tier
  labels:
    {{- include "ucm.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "ucm.labels" . | nindent 6 }}
      app.kubernetes.io/component: ram-tier
  template:
    metadata:
      labels:
        {{- include "ucm.labels" . | nindent 8 }}
        app.kubernetes.io/component: ram-tier
    spec:
      {{- include "ucm.node" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        {{- include "ucm.ownFolders" (dict "Values" .Values "names" (list "ram")) | nindent 8 }}
      containers:
        - name: ram-tier
          image: {{ toJson .Values.image }}
          command:
            - python3
            - -c
            - |
              import signal
              from ucm.config import load_settings
              from ucm.store.host import prepare_host

              prepare_host(load_settings().store_options())
              signal.pause()
          env:
            - {name: HOME, value: /tmp}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - {name: UCM_HOST_PATH, value: /cache/ram}
            - {name: UCM_HOST_SIZE, value: {{ toJson .Values.ram.size }}}
          resources:
            requests: {cpu: 10m, memory: {{ add (include "ucm.mebibytes" .Values.ram.size) 2048 }}Mi}
          volumeMounts:
            - {name: ram, mountPath: /cache/ram}
      volumes:
        {{- include "ucm.ramVolume" . | nindent 8 }}
{{- end }}
