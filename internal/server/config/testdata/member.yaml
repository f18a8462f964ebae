# One member of three, with TLS.
name: infra1
data-dir: /var/lib/tenure
wal-dir:
snapshot-count: 20000
quota-backend-bytes: 4294967296
heartbeat-interval: 200
election-timeout: 2000
listen-client-urls: https://10.0.0.1:2379,https://127.0.0.1:2379
advertise-client-urls: https://10.0.0.1:2379
listen-peer-urls: https://10.0.0.1:2380
initial-advertise-peer-urls: https://10.0.0.1:2380
initial-cluster: infra1=https://10.0.0.1:2380,infra2=https://10.0.0.2:2380,infra3=https://10.0.0.3:2380
initial-cluster-state: 'new'
discovery:
proxy: 'off'
auto-compaction-retention: "1"
grpc-keepalive-timeout: 40s
grpc-keepalive-interval: 3600000000000
enable-pprof: true
log-outputs: [stderr, stdout]
client-transport-security:
  cert-file: /pki/server.crt
  key-file: /pki/server.key
  client-cert-auth: true
  trusted-ca-file: /pki/ca.crt
peer-transport-security:
  cert-file: /pki/peer.crt
  key-file: /pki/peer.key
  allowed-cn:
    - infra2
    - infra3
socket-options:
  reuse-port: true
