"""Drives the server on the given loopback port with python3-etcd3, over gRPC."""

import io
import sys

import etcd3

client = etcd3.client(host="127.0.0.1", port=int(sys.argv[1]))
txn = client.transactions

# Keys.
first = client.put("/k/a", "1").header.revision
client.put("/k/b", "2")
value, meta = client.get("/k/a")
assert (value, meta.mod_revision, meta.version) == (b"1", first, 1)
assert [v for v, _ in client.get_prefix("/k/", sort_order="descend")] == [b"2", b"1"]
assert client.replace("/k/a", "1", "3") and not client.replace("/k/a", "1", "4")
assert not client.put_if_not_exists("/k/a", "5")

# Nested transactions.
inner = txn.txn([txn.value("/k/b") == "other"], [txn.put("/k/c", "then")], [txn.put("/k/c", "else")])
succeeded, _ = client.transaction([txn.version("/k/a") > 0], [inner], [])
assert succeeded and client.get("/k/c")[0] == b"else"

# Watches.
events, cancel = client.watch_prefix("/k/", start_revision=first)
assert [next(events).value for _ in range(4)] == [b"1", b"2", b"3", b"else"]
assert client.delete("/k/c")
assert isinstance(next(events), etcd3.events.DeleteEvent)
cancel()

# Leases. refresh() half-closes its stream and reads it to the end.
lease = client.lease(600, lease_id=4711)
client.put("/leased", "v", lease=lease)
assert [(r.ID, r.TTL) for r in lease.refresh()] == [(4711, 600)]
assert lease.granted_ttl == 600 and 0 < lease.remaining_ttl <= 600 and list(lease.keys) == [b"/leased"]
lease.revoke()
assert client.get("/leased") == (None, None)
events, cancel = client.watch("/brief")
client.put("/brief", "v", lease=client.lease(3))
assert [type(next(events)) for _ in range(2)] == [etcd3.events.PutEvent, etcd3.events.DeleteEvent]
cancel()

# A TTL on a write, as the manual shows it.
events, cancel = client.watch("/seen/42")
client.kvstub.Put(etcd3.etcdrpc.PutRequest(key=b"/seen/42", value=b"1"), metadata=[("tenure-ttl", "300ms")])
assert [type(next(events)) for _ in range(2)] == [etcd3.events.PutEvent, etcd3.events.DeleteEvent]
cancel()

# Locks.
with client.lock("door", ttl=600) as lock:
    assert lock.is_acquired()
    assert not client.lock("door").acquire(timeout=0)
assert not lock.is_acquired()

# Maintenance.
assert client.status().leader.name == next(client.members).name == "m0"
client.compact(first + 1, physical=True)
client.defragment()
assert list(client.list_alarms()) == []
snapshot = io.BytesIO()
client.snapshot(snapshot)
assert len(snapshot.getvalue()) % 512 == 32

print("passed")
