# docs/install.md. See ../machines.sh.
skip 'docker run' 'no container engine runs in the tests'
compaction=/etc/systemd/system/tenure.service.d/auto-compaction.conf

rmdir /var/lib/tenure
block 'apt install'
etcdctl put k v
test -f /var/lib/tenure/data/member/tenure/identity
grep -qz '^ETCD_AUTO_COMPACTION_RETENTION=1h$' "/proc/$(</run/tenure-a.pid)/environ"
systemctl stop tenure

# Neither an upgrade nor an installation over existing data turns compaction on.
mv /var/lib/tenure/data /var/lib/kept
rm $compaction
dpkg --install dist/*.deb
test ! -e $compaction
mv /var/lib/kept /var/lib/tenure/data
dpkg --purge tenure
dpkg --install dist/*.deb
test ! -e $compaction
systemctl start tenure
has_value http://localhost:2379 k v
