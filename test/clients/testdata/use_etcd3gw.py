"""Drives the server on the given loopback port with python3-etcd3gw, over the JSON gateway."""

import sys

import etcd3gw

# The library's default path is /v3alpha/.
client = etcd3gw.client(host="127.0.0.1", port=int(sys.argv[1]))

assert client.status()["version"].startswith("3.7.")
assert [member["name"] for member in client.members()] == ["m0"]

# Keys.
assert client.create("/k/a", "1") and not client.create("/k/a", "2")
assert client.put("/k/b", "2")
assert client.get("/k/a") == [b"1"] and client.get("/missing") == []
assert [value for value, _ in client.get_prefix("/k/", sort_order="descend")] == [b"2", b"1"]
assert client.replace("/k/a", "1", "3") and not client.replace("/k/a", "1", "4")
assert client.delete("/k/b") and not client.delete("/k/b")

# Watches. The library parses each HTTP chunk as one document, however large.
events, cancel = client.watch_prefix("/k/", start_revision=1)
assert [next(events)["kv"].get("value") for _ in range(4)] == [b"1", b"2", b"3", None]
client.put("/k/large", "x" * 200_000)
assert next(events)["kv"]["value"] == b"x" * 200_000
cancel()

# Leases.
lease = client.lease(ttl=600)
client.put("/leased", "v", lease=lease)
assert lease.refresh() == 600 and 0 < lease.ttl() <= 600 and lease.keys() == [b"/leased"]
assert lease.revoke() and client.get("/leased") == []
assert lease.refresh() == -1

# Locks.
lock = client.lock("door", ttl=600)
assert lock.acquire() and lock.is_acquired()
assert not client.lock("door").acquire()
assert lock.release() and not lock.is_acquired()

print("passed")
