#!/usr/bin/env bash
# Runs one script of pages/ on three make-believe machines, a, b and c. It must be
# the first process of new mount, network and process namespaces. There it lays
# private layers over /etc, /usr and /var, so nothing that it does reaches the host.
#
# Each machine has its own /etc/default and /var/lib/{tenure,etcd,etcd-new}, and
# the address 127.0.0.11, .12 or .13. They share a working directory, which holds dist/, and
# ca.crt, client.crt and client.key for every TLS port. A page's script may use:
#
#   block TEXT          runs the one block of the page that contains TEXT, on machine a
#   everywhere COMMAND  runs a command on each machine. In a block, `--name a` and the
#                       advertised peer URL then name that machine
#   on MACHINE COMMAND  runs a command on one
#   skip TEXT REASON    excuses the one block that contains TEXT
#   install_package     installs the .deb, and gives each machine the settings of a
#                       cluster of three with TLS, for both Tenure and etcd
#   systemctl ...       starts and stops tenure, as its unit says, and etcd
#   serves KEY VALUE    waits until all three members give that value for the key
#   ctl ARGUMENTS       runs etcdctl against machine a
#   eventually COMMAND  repeats a command until it succeeds
#
# After install_package, etcdctl's variables name the TLS files.
set -euo pipefail
script=$1 blocks=$2 kit=$3
(($$ == 1)) || { echo "$0 must run in namespaces of its own" >&2; exit 1; }

for dir in /mnt /run; do mount -t tmpfs -o mode=755 private $dir; done
for dir in etc usr var; do
	mkdir -p /mnt/layers/$dir/{upper,work}
	mount -t overlay -o "lowerdir=/$dir,upperdir=/mnt/layers/$dir/upper,workdir=/mnt/layers/$dir/work" private /$dir
done
ip link set lo up
mkdir -p /mnt/{bin,work,logs} /var/lib/{tenure,etcd,etcd-new}
printf '127.0.0.1 localhost\n127.0.0.11 a\n127.0.0.12 b\n127.0.0.13 c\n' >/etc/hosts
cp -R "$kit"/. /mnt/work
cp -R "$blocks" /mnt/blocks
cp -R "$blocks" /mnt/unused
cp "$(dirname "$0")/systemctl" /mnt/bin
ln -s "$4" /mnt/bin/etcd
ln -s "$5" /mnt/bin/etcdctl
ln -s "$6" /mnt/bin/etcdutl
cat >/mnt/bin/sudo <<'SUDO'
#!/bin/bash
[ "$1" = -u ] || exec "$@"
user=$2
shift 2
exec setpriv --reuid "$user" --regid "$user" --clear-groups "$@"
SUDO
printf '#!/bin/sh\n' >/mnt/bin/sudoedit
chmod -R a+rX /mnt/work
chmod 1777 /mnt/work
chmod +x /mnt/bin/{sudo,sudoedit,systemctl}
cd /mnt/work
unset "${!ETCD@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
export PATH=/mnt/bin:/usr/sbin:/usr/bin:/sbin:/bin MACHINE=a
trap '(($? == 0)) || tail -n 5 /mnt/logs/*' EXIT

on() {
	MACHINE=$1 unshare --mount bash -euo pipefail -c '
		for dir in /mnt/machines/$MACHINE/{etc/default,var/lib/*}; do
			[[ ! -d $dir ]] || mount --bind "$dir" "${dir#/mnt/machines/$MACHINE}"
		done
		"$@"' on "${@:2}"
}

everywhere() {
	for machine in a b c; do on $machine "$@"; done
}

find_block() {
	local found
	found=$(grep -lF -- "$1" /mnt/blocks/*) || true
	[[ -f $found ]] || { echo "exactly one block of the page must contain '$1'" >&2; return 1; }
	rm -f "/mnt/unused/${found##*/}"
	echo "$found"
}

run_block() {
	local file
	file=$(find_block "$1")
	sed -E "s/--name a( |$)/--name $MACHINE\1/; s|(advertise-peer-urls https://)a:|\1$MACHINE:|" "$file" >/mnt/running
	bash -euxo pipefail /mnt/running
}

block() { on "$MACHINE" run_block "$1"; }

skip() { echo "not run: $(head -n 1 "$(find_block "$1")"): $2"; }

eventually() {
	for _ in {1..300}; do
		"$@" >/mnt/logs/eventually 2>&1 && return
		sleep 0.2
	done
	echo "gave up waiting for: $*" >&2
	return 1
}

has_value() { [[ $(ETCDCTL_ENDPOINTS=$1 etcdctl get --print-value-only "$2") == "$3" ]]; }

serves() {
	for machine in a b c; do eventually has_value https://$machine:2379 "$1" "$2"; done
}

install_package() {
	dpkg --install dist/*.deb
	local machine address=11
	for machine in a b c; do
		local own=/mnt/machines/$machine
		mkdir -p $own/etc/default $own/var/lib/{etcd,etcd-new}
		install -d -o tenure -g tenure -m 700 $own/var/lib/tenure
		cat >$own/etc/default/etcd <<-SETTINGS
			ETCD_NAME=$machine
			ETCD_INITIAL_CLUSTER=a=https://a:2380,b=https://b:2380,c=https://c:2380
			ETCD_INITIAL_ADVERTISE_PEER_URLS=https://$machine:2380
			ETCD_ADVERTISE_CLIENT_URLS=https://$machine:2379
			ETCD_LISTEN_PEER_URLS=https://127.0.0.$address:2380
			ETCD_LISTEN_CLIENT_URLS=https://127.0.0.$address:2379
			$(printf 'ETCD_%sCERT_FILE=/mnt/work/client.crt\n' '' PEER_)
			$(printf 'ETCD_%sKEY_FILE=/mnt/work/client.key\n' '' PEER_)
			$(printf 'ETCD_%sTRUSTED_CA_FILE=/mnt/work/ca.crt\n' '' PEER_)
		SETTINGS
		cat /etc/default/tenure $own/etc/default/etcd >$own/etc/default/tenure
		echo ETCD_DATA_DIR=/var/lib/etcd/default >>$own/etc/default/etcd
		address=$((address + 1))
	done
	export ETCDCTL_CACERT=ca.crt ETCDCTL_CERT=client.crt ETCDCTL_KEY=client.key
}

ctl() { etcdctl --endpoints https://a:2379 "$@"; }

export -f on find_block run_block block eventually
# shellcheck source=/dev/null
source "$script"

for file in /mnt/unused/*; do
	[[ -f $file ]] || continue
	printf 'Add a line for this block to %s, with "block" or "skip":\n%s\n' "$script" "$(<"$file")" >&2
	failed=1
done
exit "${failed:-0}"
