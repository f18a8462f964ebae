# docs/migration.md. See ../machines.sh.
install_package
everywhere systemctl start --no-block etcd
eventually ctl put k 'on etcd'

# In place.
members=$(ctl member list)
everywhere block 'mv -T /var/lib/etcd/default'
serves k 'on etcd'
[[ $(ctl member list) == "$members" ]]
ctl put k 'changed in place'

# Back to etcd.
block 'snapshot save back.db'
everywhere systemctl stop tenure
everywhere block 'etcdutl snapshot restore back.db'
everywhere sed -i 's|/var/lib/etcd/default|/var/lib/etcd-new|' /etc/default/etcd
everywhere systemctl start --no-block etcd
serves k 'changed in place'
ctl put k 'on etcd again'

# By snapshot.
block 'snapshot save move.db'
hash=$(ctl endpoint hashkv)
everywhere systemctl stop etcd
everywhere rm -r /var/lib/tenure/data
everywhere block 'tenure snapshot restore move.db'
everywhere systemctl start --no-block tenure
serves k 'on etcd again'
[[ $(ctl endpoint hashkv) == "$hash" ]]
