# docs/continuous-backup.md. See ../machines.sh.
skip 'AnHourOnALargeStore' 'it takes the figures, in over an hour'
install_package
everywhere systemctl start --no-block tenure
eventually ctl put /app/k good

block 'age-keygen -o'
block 'backup run' >/mnt/logs/runner 2>&1 &
eventually grep -q 'stored a base' /mnt/logs/runner
block 'backup verify'
block 'output restored.db'
etcdutl snapshot status restored.db

# This cluster is younger than the examples' time and revision.
good=$(ctl put /app/k good -w fields | sed -n 's/^"Revision" : //p')
sed -i "s/--time 10m/--time 4s/; s/--revision 81234/--revision $good/" /mnt/blocks/*
eventually block 'prefix /app/ --time'
ctl put /app/k mistake
block 'prefix /app/ --revision'
serves /app/k good
