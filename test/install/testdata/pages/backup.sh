# docs/backup.md. See ../machines.sh.
skip 'LargeRoundTrip' 'it is a benchmark that needs 15 GB'
install_package
everywhere systemctl start --no-block tenure
eventually ctl put k saved

ETCDCTL_ENDPOINTS=https://a:2379 block 'snapshot status backup.db'
ctl put k 'not saved'
everywhere systemctl stop tenure
everywhere mv /var/lib/tenure/data /var/lib/tenure/old
everywhere block 'snapshot restore backup.db'
everywhere systemctl start --no-block tenure
serves k saved
