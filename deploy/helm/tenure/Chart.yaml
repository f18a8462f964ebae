apiVersion: v2
name: tenure
description: A replicated key-value server that speaks etcd's v3 API
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
keywords: [etcd, key-value, raft]
